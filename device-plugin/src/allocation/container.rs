//! The mounts, variables and devices that a worker's container is given.

use std::io;
use std::path::Path;

use warmset_crds::Holder;
use warmset_wire::{Device, Environment};

use super::proto::{CdiDevice, ContainerResponse, Mount};
use crate::state_dir::{StateDir, Tenant};

pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Injection {
    /// By a variable that NVIDIA's container runtime reads.
    Env,
    /// By the same variable, where that runtime is in a CDI mode.
    #[value(skip)]
    CdiEnv,
    /// By the Container Device Interface.
    Cdi,
}

impl Injection {
    /// Adapts to the mode of NVIDIA's runtime, given [`VISIBLE_DEVICES`] of the plugin's own container.
    ///
    /// No one value works everywhere. In legacy mode the runtime takes only a bare UUID, and in CDI
    /// mode, as the GPU Operator sets it up, only a CDI name. The plugin's pod asks the same runtime
    /// for `all`, and only the CDI modes overwrite that with `void`. They have done so since toolkit
    /// 1.15, which is also the first to resolve `runtime.nvidia.com/gpu=<uuid>`.
    pub fn for_runtime(self, own_visible_devices: Option<&str>) -> Self {
        match (self, own_visible_devices) {
            (Self::Env, Some("void")) => Self::CdiEnv,
            _ => self,
        }
    }

    /// Makes a GPU visible in the container.
    pub(super) fn inject(self, uuid: &str, container: &mut ContainerResponse) {
        let visible = match self {
            Self::Env => uuid.to_owned(),
            // The runtime generates this kind of CDI spec on demand, so none has to be on the node.
            Self::CdiEnv => format!("runtime.nvidia.com/gpu={uuid}"),
            Self::Cdi => {
                let name = format!("nvidia.com/gpu={uuid}");
                return container.cdi_devices.push(CdiDevice { name });
            }
        };
        let envs = &mut container.envs;
        envs.insert(VISIBLE_DEVICES.into(), visible);
        envs.insert(
            "NVIDIA_DRIVER_CAPABILITIES".into(),
            "compute,utility".into(),
        );
    }
}

/// Creates the worker's socket folder, device lock and model cache, and mounts them.
pub fn prepare(
    state_dir: &StateDir,
    slot: u32,
    device: &Device,
    holder: &Holder,
    tenant: &Tenant,
) -> io::Result<ContainerResponse> {
    let cache = state_dir.prepare_cache(tenant)?;
    let socket_folder = state_dir.prepare_socket_folder(slot, holder)?;
    let lock = state_dir.prepare_lock(slot, device)?;

    let inside = Environment::in_container(device.clone());
    let mount = |host: &Path, container: &Path, read_only| Mount {
        container_path: container.display().to_string(),
        host_path: host.display().to_string(),
        read_only,
    };
    let socket_folder_inside = inside.socket.parent().expect("a socket is in a folder");
    // By default the driver caches compiled kernels on the root file system, which is read-only.
    let kernels = inside.cache_dir.join("cuda").display().to_string();
    let kernels = (*device != Device::Cpu).then_some(("CUDA_CACHE_PATH", kernels));
    let variables = inside.variables().into_iter().chain(kernels);
    Ok(ContainerResponse {
        envs: variables.map(|(name, it)| (name.to_owned(), it)).collect(),
        mounts: vec![
            mount(&socket_folder, socket_folder_inside, true),
            mount(&lock, &inside.lock_file, true),
            mount(&cache, &inside.cache_dir, false),
        ],
        cdi_devices: Vec::new(),
    })
}
