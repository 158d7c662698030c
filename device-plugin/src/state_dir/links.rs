//! The links through which a worker's mounts are resolved in shared allocation.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use warmset_wire::Environment;

use super::layout::{Mounts, StateDir, create_folder};

/// In a device's folder, the link to the folder of its latest allocation.
const LATEST: &str = "latest";

impl StateDir {
    /// The paths of the links for a new allocation of the device `id`.
    ///
    /// kubelet hands on a force-deleted pod's device while that pod's container may still be created.
    /// So the folder has a random name, and the former pod's paths lead nowhere.
    pub fn reserve_links(&self, id: &str) -> io::Result<Mounts> {
        let device = self.links(id);
        create_folder(&device)?;
        for former in fs::read_dir(&device)? {
            fs::remove_dir_all(former?.path())?;
        }
        let mut folder = tempfile::Builder::new();
        let folder = folder.prefix("").rand_bytes(16).tempdir_in(&device)?.keep();
        symlink(&folder, device.join(LATEST))?;
        Ok(links_in(&folder))
    }

    /// The paths of the links for the latest allocation of the device `id`.
    pub fn latest_links(&self, id: &str) -> io::Result<Mounts> {
        Ok(links_in(&fs::read_link(self.links(id).join(LATEST))?))
    }

    /// Points `links` at `targets`, and tells the worker its devices.
    pub fn link(links: Mounts, targets: &Mounts, device_list: &str) -> io::Result<()> {
        let device_file = targets.socket_folder.join(Environment::DEVICE_FILE_NAME);
        fs::write(&device_file, device_list)?;
        fs::set_permissions(&device_file, fs::Permissions::from_mode(0o644))?;

        for (target, link) in [
            (&targets.socket_folder, links.socket_folder),
            (&targets.lock, links.lock),
            (&targets.cache, links.cache),
        ] {
            // kubelet asks again if it fails to create the container. If the link stays, the next
            // line fails and says so.
            let _ = fs::remove_file(&link);
            symlink(target, link)?;
        }
        Ok(())
    }

    fn links(&self, id: &str) -> PathBuf {
        self.part("links").join(id)
    }
}

fn links_in(folder: &Path) -> Mounts {
    Mounts {
        socket_folder: folder.join("socket"),
        lock: folder.join("lock"),
        cache: folder.join("cache"),
    }
}
