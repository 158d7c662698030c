//! How much more host memory this process can take.

use std::fs;
use std::path::Path;

/// Where one version of cgroups keeps the figures.
struct Hierarchy {
    mount: &'static str,
    /// As `/proc/self/cgroup` lists it. Version 2 lists none.
    controller: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The lines of `memory.stat` that count the page cache, which the kernel gives up on demand.
    page_cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        mount: "sys/fs/cgroup",
        controller: "",
        limit_file: "memory.max",
        usage_file: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
];

/// Nine tenths of the least that the machine and each of this process's cgroups have left. Where
/// nothing can be read, there is none.
pub fn spare_bytes() -> u64 {
    available_bytes(Path::new("/")).unwrap_or(0) / 10 * 9
}

fn available_bytes(root: &Path) -> Option<u64> {
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let machine = machine.map(|kibibytes| kibibytes.saturating_mul(1024));
    let memberships = read(&root.join("proc/self/cgroup"));
    let cgroups = (HIERARCHIES.iter()).filter_map(|cgroups| cgroups.tightest(root, &memberships));
    cgroups.chain(machine).min()
}

impl Hierarchy {
    /// A container's own cgroup may be the root of its mount, where its path names nothing.
    fn tightest(&self, root: &Path, memberships: &str) -> Option<u64> {
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let is_ours = controllers.split(',').any(|name| name == self.controller);
            is_ours.then_some(Path::new(path))
        })?;
        let mount = root.join(self.mount);
        let levels = own.ancestors().map(|level| mount.join(level));
        levels.filter_map(|level| self.left_in(&level)).min()
    }

    fn left_in(&self, cgroup: &Path) -> Option<u64> {
        let number = |file| read(&cgroup.join(file)).trim().parse::<u64>().ok();
        let (limit_bytes, usage_bytes) = (number(self.limit_file)?, number(self.usage_file)?);
        let stat = read(&cgroup.join("memory.stat"));
        let page_cache = self.page_cache.iter().filter_map(|name| field(&stat, name));
        Some(limit_bytes.saturating_sub(page_cache.fold(usage_bytes, u64::saturating_sub)))
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number on the line that starts with the word `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == name)?;
        words.next()?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:  8 kB\n");

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_bytes(root.path())
    }

    #[test]
    fn with_no_limit_the_machine_decides() {
        assert_eq!(available_with(&[MACHINE]), Some(8192));
        assert_eq!(available_with(&[]), None);
    }

    #[test]
    fn the_tightest_level_of_version_2_decides_and_its_page_cache_is_free() {
        let stat = "file 900\nactive_file 100\ninactive_file 200\n";
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pods/pod/worker\n"),
            ("sys/fs/cgroup/pods/memory.max", "5000\n"),
            ("sys/fs/cgroup/pods/memory.current", "1000\n"),
            ("sys/fs/cgroup/pods/pod/memory.max", "2000\n"),
            ("sys/fs/cgroup/pods/pod/memory.current", "1000\n"),
            ("sys/fs/cgroup/pods/pod/memory.stat", stat),
            ("sys/fs/cgroup/pods/pod/worker/memory.max", "max\n"),
            ("sys/fs/cgroup/pods/pod/worker/memory.current", "1000\n"),
        ];
        assert_eq!(available_with(&files), Some(1300));
    }

    #[test]
    fn a_container_under_version_1_finds_its_limit_at_the_mounts_root() {
        let stat = "inactive_file 1\ntotal_inactive_file 500\n";
        let using = |usage| {
            available_with(&[
                MACHINE,
                ("proc/self/cgroup", "5:cpu:/\n4:memory:/pods/pod\n0::/\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n"),
                ("sys/fs/cgroup/memory/memory.usage_in_bytes", usage),
                ("sys/fs/cgroup/memory/memory.stat", stat),
            ])
        };
        assert_eq!(
            ["1500", "9000", "100"].map(using),
            [1000, 0, 2000].map(Some)
        );
    }
}
