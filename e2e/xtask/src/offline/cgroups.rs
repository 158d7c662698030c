//! Gives the engine cgroups of its own, under which the caller's limits still hold.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::process::Pid;

use crate::interrupt;

/// What kubelet needs of cgroup v2, and the file in which each controller has its limit.
const V2_CONTROLLERS: [(&str, &str); 3] = [
    ("cpu", "cpu.max"),
    ("memory", "memory.max"),
    ("pids", "pids.max"),
];

/// A mounted hierarchy, and this process's place in it.
#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    pub mount_point: PathBuf,
    /// As `mount -o` takes them for cgroup v1. Empty for v2.
    pub controllers: String,
    own: PathBuf,
}

impl Hierarchy {
    pub fn all() -> Result<Vec<Self>> {
        let mounts = fs::read_to_string("/proc/self/mountinfo")?;
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        Ok(Self::parse(&mounts, &memberships))
    }

    fn parse(mounts: &str, memberships: &str) -> Vec<Self> {
        let locate = |membership: &str| {
            let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
            mounts
                .lines()
                .find_map(|mount| Self::at(mount, controllers, path))
        };
        memberships.lines().filter_map(locate).collect()
    }

    /// The hierarchy of `controllers`, if this line of `mountinfo` mounts it.
    fn at(mount: &str, controllers: &str, own_path: &str) -> Option<Self> {
        let (place, filesystem) = mount.split_once(" - ")?;
        let mut place = place.split(' ').skip(3);
        let (root, mount_point) = (place.next()?, Path::new(place.next()?));
        let mut filesystem = filesystem.split(' ');
        let (kind, options) = (filesystem.next()?, filesystem.nth(1)?);

        let has = |controller| options.split(',').any(|option| option == controller);
        let matches = match kind {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => controllers.split(',').all(has),
            _ => false,
        };
        let below_root = Path::new(own_path).strip_prefix(root).ok()?;
        (matches && mount_point.starts_with("/sys/fs/cgroup")).then(|| Self {
            mount_point: mount_point.to_owned(),
            controllers: controllers.to_owned(),
            own: mount_point.join(below_root),
        })
    }

    /// Whether this is cgroup v2 with all the controllers, and not an empty one beside v1.
    fn is_unified(&self) -> bool {
        self.mount_point == Path::new("/sys/fs/cgroup")
    }

    /// The cgroup in which to make the engine's: the caller's own, where that can be.
    ///
    /// A v2 cgroup that holds processes cannot hand controllers down, so there it is the nearest
    /// one above that does.
    pub fn parent(&self) -> Result<&Path> {
        if self.is_unified() {
            nearest_delegating(&self.own, &self.mount_point)
        } else {
            Ok(&self.own)
        }
    }

    /// Makes `cgroup`, a child of [`Self::parent`], and moves a process into it.
    pub fn create(&self, cgroup: &Path, pid: Pid) -> Result<()> {
        // A new v1 cpuset has no processors, and a v2 cgroup may be beside the caller's limits.
        let inherited = if self.is_unified() {
            V2_CONTROLLERS.map(|(_, limit)| limit).to_vec()
        } else if self.controllers.split(',').any(|name| name == "cpuset") {
            vec!["cpuset.cpus", "cpuset.mems"]
        } else {
            Vec::new()
        };
        let create = || {
            fs::create_dir(cgroup)?;
            for file in inherited {
                if let Ok(value) = fs::read(self.own.join(file)) {
                    fs::write(cgroup.join(file), value)?;
                }
            }
            fs::write(cgroup.join("cgroup.procs"), pid.to_string())
        };
        create().with_context(|| format!("cannot make the cgroup {}", cgroup.display()))
    }
}

fn nearest_delegating<'a>(own: &'a Path, top: &Path) -> Result<&'a Path> {
    let delegates = |cgroup: &&Path| {
        let enabled = fs::read_to_string(cgroup.join("cgroup.subtree_control")).unwrap_or_default();
        let has = |controller| enabled.split_whitespace().any(|name| name == controller);
        V2_CONTROLLERS
            .iter()
            .all(|(controller, _)| has(*controller))
    };
    let mut above = own.ancestors().take_while(|cgroup| cgroup.starts_with(top));
    above.find(delegates).with_context(|| {
        format!(
            "no cgroup hands down the cpu, memory and pids controllers: write \
             `+cpu +memory +pids` to {}/cgroup.subtree_control (in a container, first move its \
             processes to a child cgroup)",
            top.display()
        )
    })
}

/// Removes a cgroup and those below it, as soon as their dying processes have left.
pub fn remove(cgroup: &Path) -> Result<()> {
    fn remove_tree(cgroup: &Path) -> io::Result<()> {
        for entry in fs::read_dir(cgroup)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                remove_tree(&entry.path())?;
            }
        }
        fs::remove_dir(cgroup)
    }
    let what = format!("{} to empty", cgroup.display());
    interrupt::wait_for(&what, Duration::from_mins(2), || {
        Ok(remove_tree(cgroup).is_ok() || !cgroup.exists())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(mounts: &str, memberships: &str) -> Vec<(String, PathBuf)> {
        let found = Hierarchy::parse(mounts, memberships).into_iter();
        found.map(|found| (found.controllers, found.own)).collect()
    }

    #[test]
    fn v1_hierarchies_are_found_when_shared_named_or_mounted_from_below_their_root() {
        let mounts = "\
30 25 0:26 / /sys/fs/cgroup ro shared:9 - tmpfs tmpfs ro,mode=755
31 30 0:27 / /sys/fs/cgroup/unified rw shared:10 - cgroup2 cgroup2 rw
32 30 0:28 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd
33 30 0:29 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
34 30 0:30 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
        let memberships = "4:rdma:/\n3:memory:/box/ci\n2:cpu,cpuacct:/\n1:name=systemd:/a\n0::/b";
        let expected = [
            ("memory", "/sys/fs/cgroup/memory/ci"),
            ("cpu,cpuacct", "/sys/fs/cgroup/cpu,cpuacct"),
            ("name=systemd", "/sys/fs/cgroup/systemd/a"),
            ("", "/sys/fs/cgroup/unified/b"),
        ];
        let expected = expected.map(|(controllers, own)| (controllers.into(), own.into()));
        assert_eq!(places(mounts, memberships), expected);
    }

    #[test]
    fn v2_goes_under_the_nearest_cgroup_that_hands_down_every_controller() -> Result<()> {
        let top = tempfile::tempdir()?;
        let slice = top.path().join("user.slice");
        let own = slice.join("user-0.slice/login.scope");
        fs::create_dir_all(&own)?;
        let enable = |cgroup: &Path, names| fs::write(cgroup.join("cgroup.subtree_control"), names);

        enable(&slice.join("user-0.slice"), "cpuset memory pids\n")?;
        let refusal = nearest_delegating(&own, top.path()).unwrap_err();
        assert!(refusal.to_string().contains("+cpu +memory +pids"));

        enable(top.path(), "cpu io memory pids\n")?;
        enable(&slice, "cpu memory pids\n")?;
        assert_eq!(nearest_delegating(&own, top.path())?, slice);
        Ok(())
    }
}
