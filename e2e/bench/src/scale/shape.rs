//! The made-up fleet and its users: three products, eight GPUs a node, and 20 teams.

pub const GPUS_PER_NODE: u32 = 8;
pub const NAMESPACES: u32 = 20;
pub const PRODUCTS: u32 = 3;
pub const JOBS_PER_GPU: u32 = 2;
pub const RESIDENT_MODELS: u32 = 3;
const GIB: u64 = 1 << 30;
pub const MODEL_BYTES: u64 = 6 * GIB;

pub struct Product {
    pub name: &'static str,
    pub memory_bytes: u64,
    pub compute_capability: (u32, u32),
}

pub fn product(node: u32) -> Product {
    let (name, memory_gib, compute_capability) = match node % PRODUCTS {
        0 => ("NVIDIA H100", 80, (9, 0)),
        1 => ("NVIDIA A100", 40, (8, 0)),
        _ => ("NVIDIA L4", 24, (8, 9)),
    };
    Product {
        name,
        memory_bytes: memory_gib * GIB,
        compute_capability,
    }
}

pub fn node(index: u32) -> String {
    format!("node-{index}")
}

pub fn namespace(job: u32) -> String {
    format!("team-{}", job % NAMESPACES)
}

pub fn model(index: u32) -> String {
    format!("hf://bench/model-{index}")
}
