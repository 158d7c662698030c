//! The resource that gives a worker its mounts in shared allocation.

use std::path::PathBuf;
use std::time::Instant;

use tokio::sync::Notify;
use warmset_crds::{Holder, NVIDIA_GPU_RESOURCE, WORKER_RESOURCE};
use warmset_wire::{Device, Environment};

use super::*;
use crate::allocation::WorkerResource;
use crate::fixtures::WORKER;
use crate::pod_resources::{DeviceId, Usage};
use crate::state_dir::{StateDir, Tenant};

struct Node {
    kubelet: Kubelet,
    state_dir: StateDir,
    inventory: watch::Sender<Inventory>,
    /// What the next poll will show.
    held: Arc<Mutex<Vec<(Holder, DeviceId)>>>,
    _folders: [TempDir; 2],
}

impl Node {
    async fn start() -> Self {
        let ((state_folder, state_dir), folder) = (state_dir(), short_folder());
        let inventory = watch::Sender::new(inventory([card("GPU-a"), card("GPU-b")]));
        inventory.send_modify(|it| it.mode = Allocation::Shared);
        let (usage, poll_now) = (watch::Sender::new(None), Arc::new(Notify::new()));
        let resource = WorkerResource {
            namespaces: StoredGpus::default(),
            inventory: inventory.subscribe(),
            usage: usage.subscribe(),
            poll_now: poll_now.clone(),
            state_dir: state_dir.clone(),
            injection: from_flags(&[]),
        };
        tokio::spawn(resource.serve(folder.path().to_owned()));
        let held = Arc::<Mutex<Vec<_>>>::default();
        let shown = held.clone();
        tokio::spawn(async move {
            loop {
                poll_now.notified().await;
                usage.send_replace(Some(Usage {
                    polled_at: Instant::now(),
                    allocatable: Vec::new(),
                    held: shown.lock().unwrap().clone(),
                }));
            }
        });
        Self {
            kubelet: Kubelet::start(folder.path()).await,
            state_dir,
            inventory,
            held,
            _folders: [folder, state_folder],
        }
    }

    /// Admits a pod with these GPUs, in place of the last one.
    async fn admit(&mut self, pod: &Holder, gpus: &[&str]) -> ContainerResponse {
        let response = self.kubelet.allocate_ids(&["worker7"]).await.unwrap();
        let gpus = gpus.iter().map(|id| DeviceId::new(NVIDIA_GPU_RESOURCE, id));
        let devices = gpus.chain([DeviceId::new(WORKER_RESOURCE, "worker7")]);
        *self.held.lock().unwrap() = devices.map(|device| (pod.clone(), device)).collect();
        response
    }

    async fn pre_start(&mut self) -> Result<(), Status> {
        let device_ids = vec!["worker7".to_owned()];
        let request = ContainerRequest { device_ids };
        (self.kubelet.plugin.pre_start_container(request).await).map(drop)
    }
}

fn pod(namespace: &str, name: &str) -> Holder {
    Holder {
        pod: name.to_owned(),
        ..holder(namespace)
    }
}

/// What a container runtime would mount.
fn resolve(response: &ContainerResponse) -> Vec<PathBuf> {
    let paths = response.mounts.iter().map(|mount| &mount.host_path);
    paths.flat_map(fs::canonicalize).collect()
}

#[tokio::test]
async fn a_worker_gets_the_mounts_of_the_gpu_that_kubelet_chose() {
    let mut node = Node::start().await;
    assert_eq!(node.kubelet.resource_name, "warmset.dev/worker");
    let options = node.kubelet.plugin.get_device_plugin_options(Empty {});
    assert!(options.await.unwrap().get_ref().pre_start_required);
    let worker = pod("team", WORKER);
    let response = node.admit(&worker, &["GPU-b"]).await;
    assert!(resolve(&response).is_empty());
    for name in ["WARMSET_DEVICE", "NVIDIA_VISIBLE_DEVICES"] {
        assert!(!response.envs.contains_key(name));
    }

    for _ in 0..2 {
        node.pre_start().await.unwrap();
    }
    let mounted = resolve(&response);
    let device = fs::read_to_string(mounted[0].join("device")).unwrap();
    assert_eq!(device, "GPU-b");
    let tenant = Tenant::from_folder_name("team.1234").unwrap();
    let devices = [(1, Device::Gpu { uuid: device })].into();
    let exclusive = (node.state_dir.prepare_mounts(&devices, &worker, &tenant)).unwrap();
    let exclusive = [exclusive.socket_folder, exclusive.lock, exclusive.cache];
    assert_eq!(mounted, exclusive.map(|it| it.canonicalize().unwrap()));
}

#[tokio::test]
async fn a_worker_with_several_gpus_gets_each_ones_lock_and_the_first_slots_socket() {
    let (mut node, worker) = (Node::start().await, pod("team", WORKER));
    let response = node.admit(&worker, &["GPU-b", "GPU-a"]).await;
    for _ in 0..2 {
        node.pre_start().await.unwrap();
    }
    let [folder, lock, _] = resolve(&response).try_into().unwrap();
    assert_eq!(
        fs::read_to_string(folder.join("device")).unwrap(),
        "GPU-a,GPU-b"
    );
    assert_eq!(node.state_dir.socket(0, &worker).parent(), Some(&*folder));
    assert!(lock.ends_with("GPU-a"));
    let second = fs::File::open(folder.join(Environment::lock_file_name(1))).unwrap();
    second.lock().unwrap();
    let same = fs::File::open(lock.with_file_name("GPU-b")).unwrap();
    assert!(same.try_lock().is_err());
}

#[tokio::test]
async fn a_former_pods_paths_never_lead_to_its_successors_mounts() {
    let mut node = Node::start().await;
    let former = node.admit(&pod("team", WORKER), &["GPU-a"]).await;
    node.pre_start().await.unwrap();
    let targets = resolve(&former);
    let successor = node.admit(&pod("other", WORKER), &["GPU-a"]).await;
    node.pre_start().await.unwrap();

    assert!(resolve(&former).is_empty());
    assert_eq!(resolve(&successor).len(), 3);
    assert_eq!(targets.iter().filter(|it| it.exists()).count(), 3);
}

#[tokio::test]
async fn only_a_worker_with_known_gpus_may_start() {
    let mut node = Node::start().await;
    for (name, gpus, cause) in [
        ("training", &["GPU-a"][..], "only Warmset's workers"),
        (WORKER, &[], "has none"),
        (WORKER, &["GPU-a", "GPU-y"], "GPU-y, which is not"),
        (WORKER, &["GPU-z"], "GPU-z, which is not"),
        (WORKER, &["GPU-a::1"], "GPU-a::1, which is not"),
    ] {
        let response = node.admit(&pod("team", name), gpus).await;
        let refusal = node.pre_start().await.unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
        assert!(resolve(&response).is_empty());
    }
    for ids in [&["worker0", "worker1"][..], &["../locks"]] {
        assert!(node.kubelet.allocate_ids(ids).await.is_err());
    }
}

#[tokio::test]
async fn the_devices_go_when_the_mode_does() {
    let mut node = Node::start().await;
    assert_eq!(node.kubelet.next_list().await.len(), 64);
    (node.inventory).send_modify(|it| it.mode = Allocation::Dra);
    assert!(node.kubelet.next_list().await.is_empty());
    assert!(node.kubelet.allocate_ids(&["worker0"]).await.is_err());
}
