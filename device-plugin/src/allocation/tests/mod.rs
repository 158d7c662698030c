//! The gRPC services over real sockets, with the test in kubelet's part.

mod several_gpus;
mod shared;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use tempfile::TempDir;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status, Streaming};
use warmset_core::Tier;
use warmset_crds::{Allocation, Gpu, GpuStatus};

use super::endpoint::{Devices, Endpoint, Resource};
use super::exclusive::GpuResource;
use super::proto::device_plugin_client::DevicePluginClient;
use super::proto::registration_server::{Registration, RegistrationServer};
use super::proto::{
    AllocateRequest, ContainerRequest, ContainerResponse, DeviceList, Empty, RegisterRequest,
};
use super::resident_models::{ResidentIds, ResidentModels};
use crate::api::{Leases, Namespaces};
use crate::discovery::Inventory;
use crate::fixtures::{
    cached, card, from_flags, holder, inventory, parked, resident, short_folder, state_dir,
};
use crate::unix_socket;

#[tonic::async_trait]
impl Registration for mpsc::Sender<RegisterRequest> {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        self.send(request.into_inner()).await.unwrap();
        Ok(Response::new(Empty {}))
    }
}

/// One run of kubelet, with one resource registered.
struct Kubelet {
    resource_name: String,
    plugin: DevicePluginClient<Channel>,
    lists: Streaming<DeviceList>,
    _serving: JoinSet<Result<(), tonic::transport::Error>>,
}

impl Kubelet {
    async fn start(folder: &Path) -> Self {
        for socket in fs::read_dir(folder).unwrap() {
            fs::remove_file(socket.unwrap().path()).unwrap();
        }
        let listener = unix_socket::listen(&folder.join("kubelet.sock"), 0o600).unwrap();
        let (registry, mut requests) = mpsc::channel(1);
        let mut serving = JoinSet::new();
        serving.spawn(Server::builder().serve_with_incoming(
            RegistrationServer::new(registry),
            UnixListenerStream::new(listener),
        ));

        let request = requests.recv().await.unwrap();
        assert_eq!(request.version, "v1beta1");
        let address = format!("unix://{}", folder.join(request.endpoint).display());
        let mut plugin = DevicePluginClient::connect(address).await.unwrap();
        plugin.get_device_plugin_options(Empty {}).await.unwrap();
        Self {
            resource_name: request.resource_name,
            lists: plugin.list_and_watch(Empty {}).await.unwrap().into_inner(),
            plugin,
            _serving: serving,
        }
    }

    async fn next_list(&mut self) -> Vec<String> {
        let devices = self.lists.message().await.unwrap().unwrap().devices;
        assert!(devices.iter().all(|device| device.health == "Healthy"));
        devices.into_iter().map(|device| device.id).collect()
    }

    async fn allocate(&mut self) -> Result<ContainerResponse, Status> {
        self.allocate_ids(&["gpu0"]).await
    }

    async fn allocate_ids(&mut self, ids: &[&str]) -> Result<ContainerResponse, Status> {
        let device_ids = ids.iter().map(|&id| id.to_owned()).collect();
        let containers = vec![ContainerRequest { device_ids }];
        let response = self.plugin.allocate(AllocateRequest { containers }).await?;
        Ok(response.into_inner().containers.remove(0))
    }
}

async fn serve(resource: impl Resource, ids: watch::Receiver<Devices>) -> (TempDir, Kubelet) {
    let folder = short_folder();
    tokio::spawn(Endpoint::new(resource, folder.path(), ids).run());
    let kubelet = Kubelet::start(folder.path()).await;
    (folder, kubelet)
}

type StoredGpus = Arc<Mutex<Option<Vec<Gpu>>>>;

impl Leases for StoredGpus {
    async fn current_gpus(&self) -> anyhow::Result<Vec<Gpu>> {
        self.lock().unwrap().clone().context("connection refused")
    }
}

impl Namespaces for StoredGpus {
    async fn uid(&self, name: &str) -> anyhow::Result<Option<String>> {
        Ok((name != "deleted").then(|| "1234".to_owned()))
    }
}

struct Slot {
    kubelet: Kubelet,
    stored: StoredGpus,
    mode: Allocation,
    _ids: watch::Sender<Devices>,
    _folders: [TempDir; 2],
}

impl Slot {
    async fn serve(inventory: Inventory) -> Self {
        let (state_folder, state_dir) = state_dir();
        let (stored, mode) = (StoredGpus::default(), inventory.mode);
        let resource = GpuResource {
            slot: 0,
            leases: stored.clone(),
            inventory: watch::channel(inventory).1,
            state_dir,
            injection: from_flags(&[]),
        };
        let ids = watch::Sender::default();
        let (folder, kubelet) = serve(resource, ids.subscribe()).await;
        Self {
            kubelet,
            stored,
            mode,
            _ids: ids,
            _folders: [folder, state_folder],
        }
    }

    async fn with_gpu() -> Self {
        Self::serve(inventory([card("GPU-a")])).await
    }

    /// Allocates while the `Gpu` names this UUID and this holder.
    async fn allocate(
        &mut self,
        uuid: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<ContainerResponse, Status> {
        let mut gpu = Gpu::in_slot("node", 0);
        gpu.spec.holder = namespace.map(holder);
        gpu.status = Some(GpuStatus {
            uuid: uuid.map(str::to_owned),
            allocation: Some(self.mode),
            ..GpuStatus::default()
        });
        *self.stored.lock().unwrap() = Some(vec![gpu]);
        self.kubelet.allocate().await
    }
}

#[tokio::test]
async fn kubelet_follows_the_resident_models_across_its_own_restart() {
    let ids = ResidentIds::default();
    let (folder, mut kubelet) = serve(ResidentModels(Tier::Gpu), ids.subscribe(Tier::Gpu)).await;
    assert_eq!(kubelet.resource_name, "warmset.dev/resident-model");
    assert!(kubelet.next_list().await.is_empty());

    let id = |slot| format!("gpu{slot}-{}", resident("model").key());
    ids.advertise_slot(1, &[resident("model")]);
    ids.advertise_slot(10, &[resident("model")]);
    assert_eq!(kubelet.next_list().await, [id(1), id(10)]);
    ids.advertise_slot(1, &[]);
    assert_eq!(kubelet.next_list().await, [id(10)]);

    drop(kubelet);
    let mut kubelet = Kubelet::start(folder.path()).await;
    assert_eq!(kubelet.next_list().await, [id(10)]);
}

#[tokio::test]
async fn each_tier_is_a_resource_that_cannot_be_allocated() {
    let ids = ResidentIds::default();
    ids.advertise_slot(0, &[resident("a"), parked("b")]);
    ids.advertise_disk(&[cached("team", "c"), cached("other", "c")]);
    for (tier, name, id) in [
        (
            Tier::Gpu,
            "resident",
            format!("gpu0-{}", resident("a").key()),
        ),
        (
            Tier::Host,
            "parked",
            format!("gpu0-{}", resident("b").key()),
        ),
        (
            Tier::Disk,
            "cached",
            format!("disk-{}", resident("c").key()),
        ),
    ] {
        let (_folder, mut kubelet) = serve(ResidentModels(tier), ids.subscribe(tier)).await;
        assert_eq!(kubelet.resource_name, format!("warmset.dev/{name}-model"));
        assert_eq!(kubelet.next_list().await, [id]);
        let refusal = kubelet.allocate().await.unwrap_err();
        assert!(refusal.message().contains("create an InferenceJob"));
    }
}

#[tokio::test]
async fn each_holder_gets_its_own_socket_and_cache_and_the_same_lock() {
    let mut slot = Slot::serve(Inventory::cpu(1)).await;
    assert_eq!(slot.kubelet.resource_name, "warmset.dev/gpu-0");
    let team = slot.allocate(None, Some("team")).await.unwrap();
    let other = slot.allocate(None, Some("other")).await.unwrap();

    assert_eq!(team.envs["WARMSET_DEVICE"], "cpu");
    assert!(!team.envs.contains_key("NVIDIA_VISIBLE_DEVICES"));
    // (variable, read-only, shared with the other tenant, mode)
    let expected = [
        ("WARMSET_SOCKET", true, false, 0o755),
        ("WARMSET_LOCK_FILE", true, true, 0o644),
        ("WARMSET_CACHE_DIR", false, false, 0o700),
    ];
    assert_eq!(team.mounts.len(), expected.len());
    for (variable, read_only, shared, mode) in expected {
        let path = Path::new(&team.envs[variable]);
        let mut mounts = team.mounts.iter();
        let mount = mounts
            .find(|m| path.starts_with(&m.container_path))
            .unwrap();
        assert_eq!(mount.read_only, read_only, "{variable}");
        assert_eq!(other.mounts.contains(mount), shared, "{variable}");
        let permissions = fs::metadata(&mount.host_path).unwrap().permissions();
        assert_eq!(permissions.mode() & 0o777, mode, "{variable}");
    }
}

#[tokio::test]
async fn a_gpu_is_injected_and_its_compiled_kernels_are_kept_in_the_cache() {
    let mut slot = Slot::with_gpu().await;
    let response = slot.allocate(Some("GPU-a"), Some("team")).await.unwrap();
    let envs = response.envs;
    assert_eq!(envs["WARMSET_DEVICE"], "GPU-a");
    assert_eq!(envs["NVIDIA_VISIBLE_DEVICES"], "GPU-a");
    assert!(Path::new(&envs["CUDA_CACHE_PATH"]).starts_with(&envs["WARMSET_CACHE_DIR"]));
}

#[tokio::test]
async fn a_worker_in_shared_allocation_is_told_where_a_host_driver_is() {
    let (_folder, state_dir) = state_dir();
    let mut inventory = Inventory::cpu(0);
    inventory.mode = Allocation::Shared;
    let resource = super::WorkerResource {
        namespaces: StoredGpus::default(),
        inventory: watch::channel(inventory).1,
        usage: watch::channel(None).1,
        poll_now: Arc::default(),
        state_dir,
        injection: from_flags(&["--injection=host-driver", "--driver-dir=/home/nvidia"]),
    };
    let response = resource.allocate(&["worker0".into()]).await.unwrap();
    assert_eq!(response.envs["LD_LIBRARY_PATH"], "/usr/local/nvidia/lib64");
}

#[tokio::test]
async fn a_slots_resource_injects_no_gpu_with_dra_and_is_refused_in_shared_allocation() {
    let allocate = async |mode| {
        let mut inventory = inventory([card("GPU-a")]);
        inventory.mode = mode;
        let mut slot = Slot::serve(inventory).await;
        slot.allocate(Some("GPU-a"), Some("team")).await
    };
    let response = allocate(Allocation::Dra).await.unwrap();
    assert_eq!(response.envs["WARMSET_DEVICE"], "GPU-a");
    assert!(!response.envs.contains_key("NVIDIA_VISIBLE_DEVICES"));
    let refusal = allocate(Allocation::Shared).await.unwrap_err();
    assert!(refusal.message().contains("nvidia.com/gpu"), "{refusal}");
}

#[tokio::test]
async fn allocation_fails_closed() {
    let mut slot = Slot::with_gpu().await;
    let unreadable = slot.kubelet.allocate().await.unwrap_err();
    assert!(unreadable.message().contains("connection refused"));

    for (uuid, namespace, cause) in [
        (Some("GPU-a"), None, "is not leased"),
        (Some("GPU-a"), Some("deleted"), "deleted has gone"),
        (Some("GPU-former"), Some("team"), "has gone"),
        (
            Some("GPU-a"),
            Some("../locks"),
            "not the name of a namespace",
        ),
    ] {
        let refusal = slot.allocate(uuid, namespace).await.unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    }
}
