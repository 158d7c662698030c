//! A bound PVC, and the files on its volume. kind has no provisioner here, so volumes are static.

use std::path::Path;

use serde_json::{Value, json};

use super::assertions::eventually;
use super::node::Node;
use super::tenant::Tenant;
use super::{api, shell};

/// Both nodes mount one folder here.
const SHARED: &str = "/volumes";

pub struct Pvc {
    /// A node that reaches the volume.
    node: Node,
    volume: String,
    folder: String,
}

impl Pvc {
    /// `ReadWriteMany`, and open to every user as a network share is.
    pub fn shared(tenant: &Tenant, name: &str) -> Self {
        let pvc = Self::new(tenant, name, Node::control_plane(), SHARED);
        pvc.node.run(&["mkdir", "--mode=777", &pvc.folder]);
        let source = json!({"hostPath": {"path": pvc.folder, "type": "Directory"}});
        pvc.bind(tenant, name, "ReadWriteMany", source);
        pvc
    }

    /// `ReadWriteOnce`, on one node, of a real size and owned by root as a new disk is.
    pub fn local(tenant: &Tenant, name: &str, node: &Node, size_kib: u64) -> Self {
        let pvc = Self::new(tenant, name, node.clone(), "/mnt");
        let options = format!("--options=size={size_kib}k,mode=755");
        let mount = ["mount", "--mkdir", "--types=tmpfs", &options, "tmpfs"];
        node.run(&[&mount[..], &[&pvc.folder]].concat());
        let here =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]});
        let source = json!({
            "local": {"path": pvc.folder},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        });
        pvc.bind(tenant, name, "ReadWriteOnce", source);
        pvc
    }

    /// Changes the size of a [`local`](Self::local) one, while it is in use too.
    pub fn resize(&self, size_kib: u64) {
        let options = format!("--options=remount,size={size_kib}k");
        self.node.run(&["mount", &options, &self.folder]);
    }

    pub fn write(&self, path: &str, contents: &str) {
        let write = r#"umask 0 && mkdir -p "${1%/*}" && cat >"$1""#;
        let path = format!("{}/{path}", self.folder);
        let exec = ["exec", "--interactive", &self.node.name];
        let command = [&exec[..], &["sh", "-c", write, "sh", &path]].concat();
        shell::attempt("docker", &command, contents).expect("the file is written");
    }

    /// Copies a file or a folder of this machine to `path`.
    pub fn copy(&self, folder: &Path, path: &str) {
        let to = format!("{}:{}/{path}", self.node.name, self.folder);
        shell::run("docker", &["cp", folder.to_str().unwrap(), &to]);
        // safetensors saves a file for its owner alone.
        self.node.run(&["chmod", "-R", "a+rX", &self.folder]);
    }

    /// Copies a file to this machine.
    pub fn fetch(&self, path: &str, to: &Path) {
        let from = format!("{}:{}/{path}", self.node.name, self.folder);
        shell::run("docker", &["cp", &from, to.to_str().unwrap()]);
    }

    /// A file's text, less the space at its ends, if there is such a file.
    pub fn read(&self, path: &str) -> Option<String> {
        let path = format!("{}/{path}", self.folder);
        shell::attempt("docker", &["exec", &self.node.name, "cat", &path], "").ok()
    }

    /// The path of every file, in order.
    pub fn files(&self) -> Vec<String> {
        let find = ["find", &self.folder, "-ignore_readdir_race", "-type", "f"];
        let found = self.node.run(&[&find[..], &["-printf", r"%P\n"]].concat());
        let mut files: Vec<_> = found.lines().map(String::from).collect();
        files.sort();
        files
    }

    fn new(tenant: &Tenant, name: &str, node: Node, parent: &str) -> Self {
        let volume = format!("{}-{name}", tenant.kubectl.namespace);
        let folder = format!("{parent}/{volume}");
        Self {
            node,
            volume,
            folder,
        }
    }

    fn bind(&self, tenant: &Tenant, name: &str, mode: &str, mut spec: Value) {
        spec["accessModes"] = json!([mode]);
        spec["capacity"] = json!({"storage": "1Gi"});
        spec["claimRef"] = json!({"namespace": tenant.kubectl.namespace, "name": name});
        tenant.submit(&json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": self.volume},
            "spec": spec,
        }));
        tenant.submit(&json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {
                "accessModes": [mode],
                "storageClassName": "",
                "volumeName": self.volume,
                "resources": {"requests": {"storage": "1Gi"}},
            },
        }));
        let phase =
            || tenant.kubectl.get(&["persistentvolumeclaim", name])["status"]["phase"].take();
        eventually("the PVC is bound", phase, |phase| phase == "Bound");
    }
}

impl Drop for Pvc {
    fn drop(&mut self) {
        let remove = r#"umount --lazy "$1"; rm -rf "$1""#;
        let command = [
            "exec",
            &self.node.name,
            "sh",
            "-c",
            remove,
            "sh",
            &self.folder,
        ];
        shell::attempt("docker", &command, "").ok();
        api::delete("", "persistentvolume", Some(&self.volume));
    }
}
