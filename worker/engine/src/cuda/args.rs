//! The structs that kernels take. Each mirrors the one of its name in `kernels/`.

use bytemuck::{Pod, Zeroable};

use super::memory::Address;
use crate::model::config::Activation;

/// An activation as kernels number it.
pub(super) fn activation_code(activation: Activation) -> u32 {
    match activation {
        Activation::Identity => 0,
        Activation::Silu => 1,
        Activation::Gelu => 2,
        Activation::GeluTanh => 3,
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Embed {
    pub indices: Address,
    pub table: Address,
    pub out: Address,
    pub width: u32,
    pub format: u32,
    pub scale: f32,
    pub adds: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pool {
    pub x: Address,
    pub spans: Address,
    pub out: Address,
    pub width: u32,
    pub most_rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Dequantize {
    pub w: Address,
    pub out: Address,
    pub width: u32,
    pub format: u32,
    pub precision: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Finishing {
    pub sums: Address,
    pub bias: Address,
    pub out: Address,
    pub width: u32,
    pub sums_stride: u32,
    pub stride: u32,
    pub from: u32,
    pub to: u32,
    pub activation: u32,
    pub is_gated: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Norm {
    pub x: Address,
    pub selected_rows: Address,
    pub scale: Address,
    pub shift: Address,
    pub out: Address,
    pub width: u32,
    pub epsilon: f32,
    pub precision: u32,
    pub adds: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Product {
    pub x: Address,
    pub w: Address,
    pub out: Address,
    pub bias: Address,
    pub rows: u32,
    pub inputs: u32,
    pub outputs: u32,
    pub stride: u32,
    pub finish: u32,
    pub format: u32,
    pub activation: u32,
    pub precision: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct QueryTile {
    pub first_row: u32,
    pub first_position: u32,
    pub first_page: u32,
    pub first_query: u32,
    pub queries: u32,
    pub span_rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Attention {
    pub qkv: Address,
    pub cache: Address,
    pub out: Address,
    pub partials: Address,
    pub faults: Address,
    pub frequencies: Address,
    pub long_frequencies: Address,
    pub query_norm: Address,
    pub key_norm: Address,
    pub positions: Address,
    pub is_long: Address,
    pub slots: Address,
    pub tiles: Address,
    pub page_table: Address,
    pub tile_count: u32,
    pub splits: u32,
    pub query_heads: u32,
    pub kv_heads: u32,
    pub dim: u32,
    pub scale: f32,
    pub precision: u32,
    pub window: u32,
    pub sees_ahead: u32,
    pub rotated_pairs: u32,
    pub magnitude: f32,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sample {
    pub logits: Address,
    pub draws: Address,
    pub tokens: Address,
    pub vocab: u32,
    pub padding: u32,
}

/// The struct `Steer` of `kernels/steer.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct EditLogits {
    pub logits: Address,
    pub items: Address,
    pub count: u32,
    pub vocab: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Mask {
    pub logits: Address,
    pub outputs: Address,
    pub words: Address,
    pub vocab: u32,
    pub padding: u32,
}
