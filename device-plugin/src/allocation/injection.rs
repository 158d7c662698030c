//! Makes GPUs and their driver visible in a worker's container.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};

use super::proto::{CdiDevice, ContainerResponse, DeviceSpec, Mount};
use crate::nvml::Card;

pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// NVIDIA's runtime takes each mount of `/dev/null` in this folder as a request for a GPU.
const DEVICE_LIST_FOLDER: &str = "/var/run/nvidia-container-devices";
/// Where CUDA's images expect a driver that is mounted from the node.
const DRIVER_FOLDER: &str = "/usr/local/nvidia";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Method {
    /// By a variable that NVIDIA's container runtime reads.
    Env,
    /// By a mount that NVIDIA's container runtime reads.
    VolumeMounts,
    /// By the Container Device Interface.
    Cdi,
    /// By mounting the node's driver folder and device nodes, with no help from the runtime.
    HostDriver,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Injection {
    /// How a GPU reaches its worker's container.
    #[arg(long = "injection", value_enum, default_value_t = Method::Env)]
    method: Method,
    /// The node's folder that has the driver's lib64, for the host-driver method.
    #[arg(long)]
    driver_dir: Option<PathBuf>,
    /// The node's folder that has NVIDIA's device nodes.
    #[arg(long, default_value = "/dev")]
    dev_dir: PathBuf,
    /// Where that folder is mounted in the plugin's container.
    #[arg(long, default_value = "/host/dev")]
    dev_mount: PathBuf,
    #[arg(skip)]
    is_runtime_in_cdi_mode: bool,
}

impl Injection {
    /// Checks the flags, and adapts to the mode of NVIDIA's runtime, given [`VISIBLE_DEVICES`] of the
    /// plugin's own container.
    ///
    /// No one name for a GPU works everywhere. In legacy mode the runtime takes only a bare UUID, and
    /// in CDI mode, as the GPU Operator sets it up, only a CDI name. The plugin's pod asks the same
    /// runtime for `all`, and only the CDI modes overwrite that with `void`. They have done so since
    /// toolkit 1.15, which is also the first to resolve `runtime.nvidia.com/gpu=<uuid>`.
    pub fn for_runtime(mut self, own_visible_devices: Option<&str>) -> anyhow::Result<Self> {
        ensure!(
            (self.method == Method::HostDriver) == self.driver_dir.is_some(),
            "--injection=host-driver and --driver-dir go together; give both or neither"
        );
        self.is_runtime_in_cdi_mode = own_visible_devices == Some("void");
        Ok(self)
    }

    /// Makes GPUs visible in the container, under exclusive allocation.
    pub(super) fn inject(
        &self,
        cards: &[&Card],
        container: &mut ContainerResponse,
    ) -> anyhow::Result<()> {
        // The runtime generates this kind of CDI spec on demand, so none has to be on the node.
        let (kind, folder) = if self.is_runtime_in_cdi_mode {
            ("runtime.nvidia.com/gpu=", "cdi/")
        } else {
            ("", "")
        };
        let names = |prefix: &str| -> Vec<_> {
            (cards.iter().map(|card| format!("{prefix}{}", card.uuid))).collect()
        };
        match self.method {
            Method::Env => self.ask_runtime(&names(kind).join(","), cards, container),
            Method::VolumeMounts => {
                for request in names(&format!("{DEVICE_LIST_FOLDER}/{folder}{kind}")) {
                    (container.mounts).push(read_only(Path::new("/dev/null"), request));
                }
                // This replaces the `all` that CUDA's images set.
                self.ask_runtime(DEVICE_LIST_FOLDER, cards, container);
            }
            Method::Cdi => {
                let names = names("nvidia.com/gpu=").into_iter();
                (container.cdi_devices).extend(names.map(|name| CdiDevice { name }));
            }
            Method::HostDriver => self.mount_driver(cards, container)?,
        }
        Ok(())
    }

    /// Lets the container find a driver that is mounted from the node. Shared allocation needs it
    /// too, because GKE's device plugin mounts the driver but sets no search path.
    pub(super) fn set_library_path(&self, container: &mut ContainerResponse) {
        if self.method == Method::HostDriver {
            let libraries = format!("{DRIVER_FOLDER}/lib64");
            container.envs.insert("LD_LIBRARY_PATH".into(), libraries);
        }
    }

    fn ask_runtime(&self, visible: &str, cards: &[&Card], container: &mut ContainerResponse) {
        let variables = [
            (VISIBLE_DEVICES, visible),
            ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
        ];
        (container.envs).extend(variables.map(|(name, value)| (name.into(), value.into())));
        // In legacy mode a hook grants the devices without systemd's knowledge, and `systemctl
        // daemon-reload` revokes them. Those that kubelet passes on are kept.
        if !self.is_runtime_in_cdi_mode {
            container.devices = self.device_nodes(cards);
        }
    }

    fn mount_driver(
        &self,
        cards: &[&Card],
        container: &mut ContainerResponse,
    ) -> anyhow::Result<()> {
        if let Some(name) = required_nodes(cards).find(|name| !self.has_node(name)) {
            bail!(
                "the node has no {}; wait for the driver's installer to finish, or correct the \
                 chart's devices.devDir",
                self.dev_dir.join(name).display()
            );
        }
        container.devices = self.device_nodes(cards);
        let driver = self.driver_dir.iter();
        (container.mounts).extend(driver.map(|folder| read_only(folder, DRIVER_FOLDER.into())));
        self.set_library_path(container);
        Ok(())
    }

    /// Only those that exist, because a missing one would keep the container from starting.
    fn device_nodes(&self, cards: &[&Card]) -> Vec<DeviceSpec> {
        let names = required_nodes(cards).chain(["nvidia-uvm-tools".to_owned()]);
        let spec = |name| DeviceSpec {
            container_path: format!("/dev/{name}"),
            host_path: self.dev_dir.join(name).display().to_string(),
            permissions: "rw".to_owned(),
        };
        names.filter(|name| self.has_node(name)).map(spec).collect()
    }

    fn has_node(&self, name: &str) -> bool {
        (self.dev_mount.join(name).metadata()).is_ok_and(|it| it.file_type().is_char_device())
    }
}

/// The device nodes without which CUDA cannot use the cards.
fn required_nodes(cards: &[&Card]) -> impl Iterator<Item = String> {
    let own = cards
        .iter()
        .filter_map(|card| Some(format!("nvidia{}", card.minor?)));
    own.chain(["nvidiactl", "nvidia-uvm"].map(str::to_owned))
}

fn read_only(host: &Path, container_path: String) -> Mount {
    Mount {
        container_path,
        host_path: host.display().to_string(),
        read_only: true,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::fixtures::{card, from_flags};

    const NODES: [&str; 4] = ["nvidia0", "nvidia3", "nvidiactl", "nvidia-uvm"];
    const GKE: [&str; 2] = ["--injection=host-driver", "--driver-dir=/home/nvidia"];

    /// Injects `GPU-a`, whose minor number is 3, on a node that has these device nodes.
    fn inject(flags: &[&str], own: &str, nodes: &[&str]) -> anyhow::Result<ContainerResponse> {
        inject_all(&[("GPU-a", 3)], flags, own, nodes)
    }

    fn inject_all(
        gpus: &[(&str, u32)],
        flags: &[&str],
        own: &str,
        nodes: &[&str],
    ) -> anyhow::Result<ContainerResponse> {
        let dev = tempfile::tempdir().unwrap();
        for name in nodes {
            symlink("/dev/null", dev.path().join(name)).unwrap();
        }
        let injection = Injection {
            dev_mount: dev.path().to_owned(),
            ..from_flags(flags)
        };
        let cards = gpus.iter().map(|&(uuid, minor)| Card {
            minor: Some(minor),
            ..card(uuid)
        });
        let cards: Vec<_> = cards.collect();
        let mut container = ContainerResponse::default();
        (injection.for_runtime(Some(own))?).inject(&Vec::from_iter(&cards), &mut container)?;
        Ok(container)
    }

    fn host_nodes(container: &ContainerResponse) -> Vec<&str> {
        (container.devices.iter().map(|it| &*it.host_path)).collect()
    }

    #[test]
    fn a_gpu_is_named_as_the_mode_of_nvidias_runtime_requires() {
        for (own, name, request) in [
            ("all", "GPU-a", "GPU-a"),
            (
                "void",
                "runtime.nvidia.com/gpu=GPU-a",
                "cdi/runtime.nvidia.com/gpu=GPU-a",
            ),
        ] {
            let by_env = inject(&[], own, &[]).unwrap();
            assert_eq!(by_env.envs[VISIBLE_DEVICES], name);
            assert!(by_env.mounts.is_empty() && by_env.cdi_devices.is_empty());

            let by_mount = inject(&["--injection=volume-mounts"], own, &[]).unwrap();
            let request = format!("/var/run/nvidia-container-devices/{request}");
            assert_eq!(
                by_mount.mounts,
                [read_only(Path::new("/dev/null"), request)]
            );
            assert_eq!(by_mount.envs[VISIBLE_DEVICES], DEVICE_LIST_FOLDER);

            let by_cdi = inject(&["--injection=cdi"], own, &NODES).unwrap();
            assert_eq!(by_cdi.cdi_devices[0].name, "nvidia.com/gpu=GPU-a");
            assert!(by_cdi.envs.is_empty() && by_cdi.devices.is_empty());
        }
    }

    #[test]
    fn a_legacy_runtime_also_gets_the_cards_device_nodes_if_they_exist() {
        for method in ["--injection=env", "--injection=volume-mounts"] {
            let container = inject(&[method], "all", &NODES).unwrap();
            let expected = ["/dev/nvidia3", "/dev/nvidiactl", "/dev/nvidia-uvm"];
            assert_eq!(host_nodes(&container), expected);
            assert_eq!(inject(&[method], "all", &[]).unwrap().devices, []);
            assert_eq!(inject(&[method], "void", &NODES).unwrap().devices, []);
        }
    }

    #[test]
    fn every_method_passes_on_each_of_a_workers_gpus() {
        let inject = |flags: &[&str], own| {
            inject_all(&[("GPU-a", 3), ("GPU-b", 0)], flags, own, &NODES).unwrap()
        };
        assert_eq!(inject(&[], "all").envs[VISIBLE_DEVICES], "GPU-a,GPU-b");
        let names = "runtime.nvidia.com/gpu=GPU-a,runtime.nvidia.com/gpu=GPU-b";
        assert_eq!(inject(&[], "void").envs[VISIBLE_DEVICES], names);

        let mounts = inject(&["--injection=volume-mounts"], "all").mounts;
        let paths: Vec<_> = mounts.into_iter().map(|it| it.container_path).collect();
        assert_eq!(
            paths,
            ["a", "b"].map(|it| format!("{DEVICE_LIST_FOLDER}/GPU-{it}"))
        );

        let devices = inject(&["--injection=cdi"], "all").cdi_devices;
        let names: Vec<_> = devices.iter().map(|it| &it.name).collect();
        assert_eq!(names, ["nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"]);

        for flags in [&[][..], &GKE] {
            let nodes = [
                "/dev/nvidia3",
                "/dev/nvidia0",
                "/dev/nvidiactl",
                "/dev/nvidia-uvm",
            ];
            assert_eq!(host_nodes(&inject(flags, "all")), nodes);
        }
    }

    #[test]
    fn a_driver_containers_device_nodes_appear_in_dev() {
        let container = inject(&["--dev-dir=/run/driver/dev"], "all", &NODES).unwrap();
        assert_eq!(host_nodes(&container)[0], "/run/driver/dev/nvidia3");
        assert_eq!(container.devices[0].container_path, "/dev/nvidia3");
    }

    #[test]
    fn a_host_driver_is_mounted_with_its_search_path_and_device_nodes() {
        let container = inject(&GKE, "all", &NODES).unwrap();
        let driver = read_only(Path::new("/home/nvidia"), "/usr/local/nvidia".into());
        assert_eq!(container.mounts, [driver]);
        assert_eq!(container.envs["LD_LIBRARY_PATH"], "/usr/local/nvidia/lib64");
        assert_eq!(host_nodes(&container).len(), 3);

        let refusal = inject(&GKE, "all", &NODES[..3]).unwrap_err().to_string();
        assert!(refusal.contains("has no /dev/nvidia-uvm;"), "{refusal}");
    }

    #[test]
    fn the_driver_folder_is_neither_missed_nor_ignored() {
        for flag in GKE {
            let refusal = inject(&[flag], "all", &NODES).unwrap_err().to_string();
            assert!(refusal.contains("give both or neither"), "{refusal}");
        }
    }
}
