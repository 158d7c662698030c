//! The mounts and variables that a worker's container is given.

use std::path::Path;

use tonic::Status;
use warmset_crds::Holder;
use warmset_wire::{Device, Environment};

use super::proto::{ContainerResponse, Mount};
use crate::api::Namespaces;
use crate::state_dir::{Mounts, Tenant};

/// The tenant whose cache the worker gets.
pub async fn tenant(namespaces: &impl Namespaces, worker: &Holder) -> Result<Tenant, Status> {
    let namespace = worker.namespace.clone();
    let uid = namespaces.uid(&namespace).await.map_err(|error| {
        Status::unavailable(format!("cannot read the namespace {namespace}: {error:#}"))
    })?;
    let uid =
        uid.ok_or_else(|| Status::not_found(format!("the namespace {namespace} has gone")))?;
    Ok(Tenant { namespace, uid })
}

/// Mounts the worker's socket folder, device lock and model cache. `devices` is empty if kubelet has
/// yet to say which GPUs the worker has.
pub fn mount(mounts: &Mounts, devices: Vec<Device>) -> ContainerResponse {
    let inside = Environment::in_container(devices);
    let mount = |host: &Path, container: &Path, read_only| Mount {
        container_path: container.display().to_string(),
        host_path: host.display().to_string(),
        read_only,
    };
    let socket_folder_inside = inside.socket.parent().expect("a socket is in a folder");
    // By default the driver caches compiled kernels on the root file system, which is read-only.
    let kernels = inside.cache_dir.join("cuda").display().to_string();
    let kernels = (!inside.devices.contains(&Device::Cpu)).then_some(("CUDA_CACHE_PATH", kernels));
    let variables = (inside.variables().into_iter().chain(kernels))
        .filter(|&(name, _)| !inside.devices.is_empty() || name != Environment::DEVICE_VARIABLE);
    ContainerResponse {
        envs: variables.map(|(name, it)| (name.to_owned(), it)).collect(),
        mounts: vec![
            mount(&mounts.socket_folder, socket_folder_inside, true),
            mount(&mounts.lock, &inside.lock_file, true),
            mount(&mounts.cache, &inside.cache_dir, false),
        ],
        ..ContainerResponse::default()
    }
}
