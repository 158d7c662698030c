//! How much more host memory this process can take.

use std::path::Path;
use std::{fmt, fs};

use warmset_core::Size;

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED_BYTES: u64 = 1 << 62;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostMemory {
    pub bytes: u64,
    pub source: Source,
}

/// Where the figure comes from. It prints as a phrase that follows the figure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Available,
    Cgroup { limit_bytes: u64 },
    Total,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Available => f.write_str("available on the machine"),
            Self::Cgroup { limit_bytes } => {
                write!(f, "left of a cgroup's limit of {}", Size(*limit_bytes))
            }
            Self::Total => f.write_str("of total RAM, since what is available cannot be read"),
        }
    }
}

/// Where one version of cgroups keeps the figures.
struct Hierarchy {
    mount: &'static str,
    /// As `/proc/self/cgroup` lists it. Version 2 lists none.
    controller: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The lines of `memory.stat` that count the page cache, which the kernel gives up on demand.
    /// Locked pages and shared memory are in neither.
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

impl HostMemory {
    /// The least that the machine and each of this process's cgroups have left.
    pub fn measure() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Option<Self> {
        let meminfo = read(&root.join("proc/meminfo"));
        let machine = |name, source| {
            let bytes = field(&meminfo, name)?.saturating_mul(1024);
            Some(Self { bytes, source })
        };
        let machine = machine("MemAvailable:", Source::Available)
            .or_else(|| machine("MemTotal:", Source::Total));
        let memberships = read(&root.join("proc/self/cgroup"));
        let cgroups = (HIERARCHIES.iter()).filter_map(|kind| kind.tightest(root, &memberships));
        cgroups.chain(machine).min_by_key(|memory| memory.bytes)
    }
}

impl Hierarchy {
    /// A container's own cgroup may be the root of its mount, where its path names nothing.
    fn tightest(&self, root: &Path, memberships: &str) -> Option<HostMemory> {
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let is_ours = controllers.split(',').any(|name| name == self.controller);
            is_ours.then_some(Path::new(path))
        })?;
        let mount = root.join(self.mount);
        let levels = own.ancestors().map(|level| mount.join(level));
        (levels.filter_map(|level| self.left_in(&level))).min_by_key(|memory| memory.bytes)
    }

    fn left_in(&self, cgroup: &Path) -> Option<HostMemory> {
        let number = |file| read(&cgroup.join(file)).trim().parse::<u64>().ok();
        let limit_bytes = number(self.limit_file).filter(|&bytes| bytes < UNLIMITED_BYTES)?;
        let usage_bytes = number(self.usage_file)?;
        let stat = read(&cgroup.join("memory.stat"));
        let page_cache = self.page_cache.iter().filter_map(|name| field(&stat, name));
        Some(HostMemory {
            bytes: limit_bytes.saturating_sub(page_cache.fold(usage_bytes, u64::saturating_sub)),
            source: Source::Cgroup { limit_bytes },
        })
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
        memory_with(files).map(|memory| memory.bytes)
    }

    fn memory_with(files: &[(&str, &str)]) -> Option<HostMemory> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        HostMemory::under(root.path())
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
    fn total_ram_is_the_last_resort_and_says_so() {
        let memory = memory_with(&[
            ("proc/meminfo", "MemTotal: 99 kB\n"),
            ("proc/self/cgroup", "4:memory:/pod\n"),
            ("sys/fs/cgroup/memory/pod/memory.limit_in_bytes", "1000\n"),
            (
                "sys/fs/cgroup/memory/memory.limit_in_bytes",
                "9223372036854771712\n",
            ),
            (
                "sys/fs/cgroup/memory/memory.usage_in_bytes",
                "9223372036854771711\n",
            ),
        ]);
        let HostMemory { bytes, source } = memory.unwrap();
        assert_eq!(bytes, 99 * 1024);
        assert!(source.to_string().contains("total RAM"), "{source}");
    }

    #[test]
    fn an_ancestor_under_version_1_may_be_the_tightest_and_its_locked_pages_are_not_free() {
        let stat = "total_cache 900\ntotal_unevictable 800\ntotal_active_file 100\n";
        let memory = memory_with(&[
            MACHINE,
            ("proc/self/cgroup", "4:cpu,memory:/pods/pod\n"),
            ("sys/fs/cgroup/memory/pods/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/pods/memory.usage_in_bytes", "2900\n"),
            ("sys/fs/cgroup/memory/pods/memory.stat", stat),
            (
                "sys/fs/cgroup/memory/pods/pod/memory.limit_in_bytes",
                "2000\n",
            ),
            ("sys/fs/cgroup/memory/pods/pod/memory.usage_in_bytes", "0\n"),
        ]);
        let source = Source::Cgroup { limit_bytes: 3000 };
        assert_eq!(memory, Some(HostMemory { bytes: 200, source }));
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
