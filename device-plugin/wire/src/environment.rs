//! What the plugin gives a worker's container when kubelet allocates its devices.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io, iter};

const DEVICE: &str = Environment::DEVICE_VARIABLE;
const SOCKET: &str = "WARMSET_SOCKET";
const CACHE_DIR: &str = "WARMSET_CACHE_DIR";
const LOCK_FILE: &str = "WARMSET_LOCK_FILE";

/// A worker's devices and paths. Each is an environment variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Environment {
    /// `WARMSET_DEVICE`: the UUID of each GPU to use, or `cpu` for each CPU slot, with commas between
    /// them. There is at least one, and a worker uses no other.
    ///
    /// In shared allocation the GPUs are not known when the variables are set. The list is then in a
    /// file beside the socket.
    pub devices: Vec<Device>,
    /// `WARMSET_SOCKET`: the plugin's socket, in a read-only folder. It comes and goes with the plugin.
    pub socket: PathBuf,
    /// `WARMSET_CACHE_DIR`: a writable folder that outlives the pod. The namespace's other workers on
    /// the node use it at the same time.
    pub cache_dir: PathBuf,
    /// `WARMSET_LOCK_FILE`: a read-only file that stands for the first device. Those of the other
    /// devices are beside the socket, and have the names of [`Self::lock_file_name`].
    pub lock_file: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    /// `uuid` is as NVML spells it: `GPU-` and five groups of hexadecimal digits.
    Gpu {
        uuid: String,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum EnvironmentError {
    #[error(
        "{0} is not set; the device plugin sets it in a container that asks for a warmset.dev/gpu-N \
         or a warmset.dev/worker"
    )]
    Missing(&'static str),
    #[error("{DEVICE} lists {0:?}; a device is \"cpu\" or a UUID that starts with \"GPU-\"")]
    Device(String),
    #[error("cannot lock {}: {cause}", path.display())]
    Lock { path: PathBuf, cause: io::Error },
}

impl Environment {
    /// The user and group that a worker runs as, and that own its cache.
    pub const USER_ID: u32 = 65532;

    /// The socket's name within the folder that is mounted.
    pub const SOCKET_NAME: &str = "plugin.sock";

    pub const DEVICE_VARIABLE: &str = "WARMSET_DEVICE";

    /// The file in that folder that lists the devices if the variable is not set.
    pub const DEVICE_FILE_NAME: &str = "device";

    /// The file in that folder that stands for the device at this index, which is above 0.
    pub fn lock_file_name(index: usize) -> String {
        format!("device-{index}.lock")
    }

    /// The paths at which the plugin mounts things in a worker's container.
    pub fn in_container(devices: Vec<Device>) -> Self {
        Self {
            devices,
            socket: Path::new("/run/warmset/plugin").join(Self::SOCKET_NAME),
            cache_dir: "/var/cache/warmset".into(),
            lock_file: "/run/warmset/device.lock".into(),
        }
    }

    /// Reads this process's variables.
    pub fn from_env() -> Result<Self, EnvironmentError> {
        Self::from_lookup(std::env::var_os)
    }

    fn from_lookup(
        lookup: impl Fn(&'static str) -> Option<OsString>,
    ) -> Result<Self, EnvironmentError> {
        let variable = |name| lookup(name).ok_or(EnvironmentError::Missing(name));
        let from_file = || {
            let file = Path::new(&lookup(SOCKET)?).with_file_name(Self::DEVICE_FILE_NAME);
            fs::read_to_string(file).ok().map(OsString::from)
        };
        let list = variable(DEVICE).or_else(|missing| from_file().ok_or(missing))?;
        Ok(Self {
            devices: Device::parse_list(&list.to_string_lossy())?,
            socket: variable(SOCKET)?.into(),
            cache_dir: variable(CACHE_DIR)?.into(),
            lock_file: variable(LOCK_FILE)?.into(),
        })
    }

    /// The names and values that [`Self::from_env`] reads.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        [
            (DEVICE, Device::list(&self.devices)),
            (SOCKET, self.socket.display().to_string()),
            (CACHE_DIR, self.cache_dir.display().to_string()),
            (LOCK_FILE, self.lock_file.display().to_string()),
        ]
    }

    /// Makes this process the only worker of its devices until the returned files are closed.
    ///
    /// Kubernetes hands on a force-deleted pod's devices while its process may still live. Then this
    /// calls `on_wait`, and blocks until that process has gone.
    pub fn lock_devices(&self, mut on_wait: impl FnMut()) -> Result<Vec<File>, EnvironmentError> {
        let others = (1..self.devices.len())
            .map(|index| self.socket.with_file_name(Self::lock_file_name(index)));
        let mut files = Vec::new();
        for path in iter::once(self.lock_file.clone()).chain(others) {
            match File::open(&path).and_then(|file| Ok((file.metadata()?.ino(), file))) {
                Ok((inode, file)) => files.push((inode, file, path)),
                Err(cause) => return Err(EnvironmentError::Lock { path, cause }),
            }
        }
        // Every worker takes the locks in the same order, so that two cannot wait for each other.
        files.sort_by_key(|&(inode, ..)| inode);
        let locked = files.into_iter().map(|(_, file, path)| {
            lock(file, &mut on_wait).map_err(|cause| EnvironmentError::Lock { path, cause })
        });
        locked.collect()
    }
}

fn lock(file: File, on_wait: impl FnOnce()) -> io::Result<File> {
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            on_wait();
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}

impl Device {
    /// The devices with commas between them, as NVIDIA's variables also list GPUs.
    pub fn list(devices: &[Self]) -> String {
        let names: Vec<_> = devices.iter().map(Self::to_string).collect();
        names.join(",")
    }

    /// Reads what [`Self::list`] writes.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, EnvironmentError> {
        text.split(',').map(str::parse).collect()
    }
}

impl FromStr for Device {
    type Err = EnvironmentError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_uuid = text.starts_with("GPU-")
            && (text.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        match text {
            "cpu" => Ok(Self::Cpu),
            uuid if is_uuid => Ok(Self::Gpu { uuid: uuid.into() }),
            other => Err(EnvironmentError::Device(other.into())),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Gpu { uuid } => uuid,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_worker_reads_what_the_plugin_sets() {
        for list in ["cpu", "GPU-0a1b-2c", "cpu,cpu", "GPU-b,GPU-a"] {
            let given = Environment::in_container(Device::parse_list(list).unwrap());
            let variables = HashMap::from(given.variables());
            assert_eq!(variables[DEVICE], list);
            let read = Environment::from_lookup(|name| variables.get(name).map(Into::into));
            assert_eq!(read.unwrap(), given);
        }
    }

    #[test]
    fn without_the_variable_the_devices_are_read_from_beside_the_socket() {
        let folder = tempfile::tempdir().unwrap();
        let given = Environment {
            socket: folder.path().join(Environment::SOCKET_NAME),
            ..Environment::in_container(Device::parse_list("GPU-0a,GPU-0b").unwrap())
        };
        let mut variables = HashMap::from(given.variables());
        let device = variables.remove(DEVICE).unwrap();
        let read = || Environment::from_lookup(|name| variables.get(name).map(Into::into));
        assert!(read().is_err());
        fs::write(folder.path().join(Environment::DEVICE_FILE_NAME), device).unwrap();
        assert_eq!(read().unwrap(), given);
    }

    #[test]
    fn a_missing_variable_is_named() {
        let error = Environment::from_lookup(|_| None).unwrap_err();
        assert!(error.to_string().starts_with("WARMSET_DEVICE is not set"));
    }

    #[test]
    fn a_list_holds_only_cpu_slots_and_gpus() {
        for text in ["", "all", "0", "GPU-a,", "GPU-a, GPU-b", "GPU-../a"] {
            assert!(Device::parse_list(text).is_err(), "{text}");
        }
    }

    /// A worker whose folder is `name`, and whose devices have these lock files.
    fn worker(node: &Path, name: &str, locks: &[&str]) -> Environment {
        let folder = node.join(name);
        fs::create_dir(&folder).unwrap();
        for (index, lock) in locks.iter().enumerate() {
            File::create(node.join(lock)).unwrap();
            let link = folder.join(Environment::lock_file_name(index));
            fs::hard_link(node.join(lock), link).unwrap();
        }
        Environment {
            socket: folder.join(Environment::SOCKET_NAME),
            lock_file: node.join(locks[0]),
            ..Environment::in_container(vec![Device::Cpu; locks.len()])
        }
    }

    #[test]
    fn a_worker_waits_for_whoever_has_one_of_its_devices() {
        for (first, second) in [(&["a"][..], &["a"][..]), (&["a", "b"], &["c", "b"])] {
            let node = tempfile::tempdir().unwrap();
            let first = worker(node.path(), "first", first);
            let second = worker(node.path(), "second", second);
            let mut held = Some(first.lock_devices(|| panic!("they were free")).unwrap());
            second.lock_devices(|| held = None).unwrap();
            assert!(held.is_none(), "it did not wait");
        }
    }

    #[test]
    fn workers_lock_the_same_devices_in_the_same_order() {
        let node = tempfile::tempdir().unwrap();
        let order = |name, locks| {
            let files = worker(node.path(), name, locks).lock_devices(|| {});
            let inode = |file: &File| file.metadata().unwrap().ino();
            files.unwrap().iter().map(inode).collect::<Vec<_>>()
        };
        assert_eq!(order("first", &["a", "b"]), order("second", &["b", "a"]));
    }
}
