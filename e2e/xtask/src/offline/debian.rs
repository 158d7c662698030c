//! Downloads and unpacks Debian packages, with an apt state of our own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process::{Run, cmd};
use crate::{paths, progress};

/// The root's release: the last whose systemd boots on cgroup v1 as well as v2.
const ROOT_RELEASE: &str = "bookworm";
/// Where Docker, containerd and etcd are new enough. They run on the older release's C library.
const TOOLS_RELEASE: &str = "trixie";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

const ROOT_PACKAGES: &str = "catatonit,conntrack,containernetworking-plugins,dbus,iproute2,\
    iptables,jq,libseccomp2,mawk,mount,procps,runc,systemd";
const TOOL_PACKAGES: [&str; 5] = [
    "containerd",
    "docker-buildx",
    "docker-cli",
    "docker.io",
    "etcd-server",
];

/// The unpacked packages.
pub struct Packages {
    pub folder: PathBuf,
}

impl Packages {
    /// Where the packages are once they have been fetched.
    pub fn locate() -> Self {
        let folder = paths::work("debian");
        Self { folder }
    }

    pub fn fetch() -> Result<Self> {
        let packages = Self::locate();
        let recipe = format!("{ROOT_RELEASE} {ROOT_PACKAGES} {TOOLS_RELEASE} {TOOL_PACKAGES:?}");
        paths::cached(&packages.folder, &recipe, || {
            let apt = progress::silent_step("Fetching Docker, containerd and etcd", || {
                let apt = Apt::update(packages.folder.join("apt"))?;
                apt.unpack(TOOLS_RELEASE, &TOOL_PACKAGES, &packages.tools())?;
                apt.unpack_source("kind", &packages.kind_source())?;
                Ok(apt)
            })?;
            progress::silent_step("Making a Debian root for the engine and the nodes", || {
                apt.bootstrap(&packages.root())?;
                paths::remove(&apt.folder)
            })
        })?;
        Ok(packages)
    }

    /// A small Debian system.
    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// The files of Docker, containerd and etcd, laid out to go on top of the root.
    pub fn tools(&self) -> PathBuf {
        self.folder.join("tools")
    }

    /// kind's source, which has the units and the entrypoint of a node.
    pub fn kind_source(&self) -> PathBuf {
        self.folder.join("kind")
    }
}

/// The code name of the host's Debian release.
pub fn host_release() -> Result<&'static str> {
    let description = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let says = |wanted: &str| description.lines().any(|line| line == wanted);
    [ROOT_RELEASE, TOOLS_RELEASE]
        .into_iter()
        .find(|release| says("ID=debian") && says(&format!("VERSION_CODENAME={release}")))
        .context("this machine runs neither Debian 12 nor Debian 13")
}

/// The Debian mirror that the host's apt uses.
fn mirror() -> Result<String> {
    let release = format!("Release: {}", host_release()?);
    // A repository's origin is known only after an `apt-get update`.
    for narrowing in ["Origin: Debian", "--no-release-info"] {
        let found = cmd!("apt-get", "indextargets", "--format", "$(REPO_URI)")
            .args([narrowing, &release, "Component: main"])
            .read()?;
        if let Some(mirror) = found.lines().next() {
            return Ok(mirror.to_owned());
        }
    }
    anyhow::bail!("apt has no Debian mirror: add one in /etc/apt/sources.list.d")
}

struct Apt {
    folder: PathBuf,
    repository: String,
}

impl Apt {
    fn update(folder: PathBuf) -> Result<Self> {
        for part in ["lists/partial", "cache/archives/partial", "no-parts"] {
            fs::create_dir_all(folder.join(part))?;
        }
        let repository = format!("[signed-by={KEYRING}] {}", mirror()?);
        let sources = format!(
            "deb {repository} {ROOT_RELEASE} main\n\
             deb {repository} {TOOLS_RELEASE} main\n\
             deb-src {repository} {TOOLS_RELEASE} main\n"
        );
        fs::write(folder.join("sources.list"), sources)?;
        let apt = Self { folder, repository };
        apt.get().args(["update", "--error-on=any"]).quietly()?;
        Ok(apt)
    }

    fn get(&self) -> Command {
        let mut apt_get = Command::new("apt-get");
        for (option, name) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "no-parts"),
            ("Dir::State::Lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            let path = self.folder.join(name);
            apt_get.args(["-o", &format!("{option}={}", path.display())]);
        }
        apt_get.args(["-qq", "-o", "APT::Sandbox::User=root"]);
        apt_get.args(["-o", "Acquire::Retries=3"]);
        apt_get
    }

    /// Runs `apt-get` in an empty folder, and returns the files that it leaves there.
    fn download(&self, apt_get: &mut Command) -> Result<Vec<PathBuf>> {
        let downloads = self.folder.join("downloads");
        paths::empty(&downloads)?;
        apt_get.current_dir(&downloads).quietly()?;
        let files = fs::read_dir(downloads)?;
        files.map(|file| Ok(file?.path())).collect()
    }

    fn unpack(&self, release: &str, packages: &[&str], into: &Path) -> Result<()> {
        let packages = packages.iter().map(|name| format!("{name}/{release}"));
        for archive in self.download(self.get().arg("download").args(packages))? {
            cmd!("dpkg-deb", "--extract", archive, into).quietly()?;
        }
        Ok(())
    }

    fn unpack_source(&self, package: &str, into: &Path) -> Result<()> {
        let arguments = ["source", "--download-only", "--tar-only", package];
        let mut archives = self.download(self.get().args(arguments))?;
        archives.retain(|archive| archive.to_string_lossy().contains(".orig.tar."));
        ensure!(
            archives.len() == 1,
            "{package} has no single source archive"
        );
        fs::create_dir_all(into)?;
        cmd!(
            "tar",
            "-xf",
            archives[0],
            "--strip-components=1",
            "-C",
            into
        )
        .quietly()
    }

    fn bootstrap(&self, root: &Path) -> Result<()> {
        let unpacked = self.folder.join("mmdebstrap");
        self.unpack(ROOT_RELEASE, &["mmdebstrap"], &unpacked)?;
        let programs = unpacked.join("usr/bin");
        let path = env::join_paths([&programs, Path::new("/usr/sbin"), Path::new("/usr/bin")])?;
        let unwanted = ["doc", "locale", "man"]
            .map(|folder| format!("--dpkgopt=path-exclude=/usr/share/{folder}/*"));
        // In namespaces, so that its mounts and processes go when it does, however it ends.
        cmd!(
            "unshare",
            "--mount",
            "--pid",
            "--uts",
            "--ipc",
            "--mount-proc"
        )
        .args(["--kill-child", "mmdebstrap", "--mode=root"])
        .args(["--variant=essential", "--dpkgopt=force-unsafe-io"])
        .args(unwanted)
        .args(["--include", ROOT_PACKAGES, ROOT_RELEASE])
        .arg(root)
        .arg(format!("deb {} {ROOT_RELEASE} main", self.repository))
        .env("PATH", path)
        .quietly()
    }
}
