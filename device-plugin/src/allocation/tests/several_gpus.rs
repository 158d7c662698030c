//! A worker that requests the resources of several slots.

use std::os::unix::fs::MetadataExt;

use warmset_wire::Environment;

use super::*;
use crate::state_dir::StateDir;

/// A node whose slots have these holders.
struct Node {
    inventory: Inventory,
    stored: StoredGpus,
    state_dir: StateDir,
    folder: TempDir,
}

impl Node {
    fn new(inventory: Inventory, namespaces: [&str; 4]) -> Self {
        let gpus = (0..).zip(namespaces).map(|(slot, namespace)| {
            let mut gpu = Gpu::in_slot("node", slot);
            gpu.spec.holder = Some(holder(namespace));
            gpu.status = Some(GpuStatus {
                uuid: inventory.occupant(slot).card().map(|it| it.uuid.clone()),
                allocation: Some(inventory.mode),
                ..GpuStatus::default()
            });
            gpu
        });
        // The API server lists them by name, which is not the order of their slots.
        let mut gpus: Vec<_> = gpus.collect();
        gpus.reverse();
        let (folder, state_dir) = state_dir();
        Self {
            inventory,
            stored: Arc::new(Mutex::new(Some(gpus))),
            state_dir,
            folder,
        }
    }

    async fn allocate(&self, slot: u32) -> Result<ContainerResponse, Status> {
        let resource = GpuResource {
            slot,
            leases: self.stored.clone(),
            inventory: watch::channel(self.inventory.clone()).1,
            state_dir: self.state_dir.clone(),
            injection: from_flags(&[]),
        };
        resource.allocate(&[]).await
    }
}

fn four_gpus(mode: Allocation) -> Inventory {
    let mut inventory = inventory(["GPU-a", "GPU-b", "GPU-c", "GPU-d"].map(card));
    inventory.mode = mode;
    inventory
}

#[tokio::test]
async fn each_resource_describes_all_of_its_workers_devices_and_no_other() {
    let gpus = "GPU-a,GPU-c,GPU-d";
    let gpu_locks = ["GPU-a", "GPU-c", "GPU-d"];
    for (inventory, devices, injected, locks) in [
        (
            four_gpus(Allocation::Exclusive),
            gpus,
            Some(gpus),
            gpu_locks,
        ),
        (four_gpus(Allocation::Dra), gpus, None, gpu_locks),
        (
            Inventory::cpu(4),
            "cpu,cpu,cpu",
            None,
            ["cpu-0", "cpu-2", "cpu-3"],
        ),
    ] {
        let node = Node::new(inventory, ["team", "other", "team", "team"]);
        let response = node.allocate(3).await.unwrap();
        for slot in [0, 2] {
            assert_eq!(node.allocate(slot).await.unwrap(), response);
        }
        assert_eq!(response.envs["WARMSET_DEVICE"], devices);
        let visible = response.envs.get("NVIDIA_VISIBLE_DEVICES");
        assert_eq!(visible.map(String::as_str), injected);

        let [folder, lock] = [0, 1].map(|it| Path::new(&response.mounts[it].host_path));
        assert_eq!(
            node.state_dir.socket(0, &holder("team")).parent(),
            Some(folder)
        );
        let link = |index| folder.join(Environment::lock_file_name(index));
        let inode = |path: std::path::PathBuf| path.metadata().unwrap().ino();
        let locks = locks.map(|name| node.folder.path().join("v1/locks").join(name));
        assert_eq!(
            [lock.to_owned(), link(1), link(2)].map(inode),
            locks.map(inode)
        );

        let other = node.allocate(1).await.unwrap();
        assert!(!other.mounts.iter().any(|it| response.mounts.contains(it)));
    }
}

#[tokio::test]
async fn a_worker_is_refused_if_any_of_its_devices_has_gone() {
    let mut node = Node::new(four_gpus(Allocation::Exclusive), ["team"; 4]);
    node.inventory.offer_only(|card| card.uuid != "GPU-c");
    let refusal = node.allocate(0).await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "the device behind warmset.dev/gpu-2 has gone"
    );
}
