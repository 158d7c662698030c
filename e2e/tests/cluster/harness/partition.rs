//! A node that the control plane cannot reach, while its workers still reach their storage.

use super::assertions::{eventually, text};
use super::fault::Fault;
use super::kubectl::Kubectl;
use super::node::Node;
use super::shell;

const CHAIN: &str = "WARMSET-PARTITION";
const API_PORT: &str = "6443";

impl Node {
    /// Drops the packets between the API server and this node's kubelet and device plugin.
    /// An operator that happens to run there is spared.
    pub fn partition(&self) -> Fault {
        let plugin = self.plugin().expect("the node has a plugin");
        let node = self.clone();
        let partitioned = Fault::until_dropped(move || {
            node.end_partition();
            node.await_contact();
        });
        if self.iptables(&["--new-chain", CHAIN]).is_ok() {
            for hook in ["INPUT", "OUTPUT", "FORWARD"] {
                self.iptables(&["--insert", hook, "--jump", CHAIN]).unwrap();
            }
        }
        let api = ["-p", "tcp", "-m", "multiport", "--ports", API_PORT];
        let drop = |whose: &[&str]| {
            let rule = [&["--append", CHAIN], &api[..], whose, &["-j", "DROP"]];
            self.iptables(&rule.concat()).unwrap();
        };
        drop(&["--source", text(&plugin["status"]["podIP"])]);
        drop(&["--destination", text(&plugin["status"]["podIP"])]);
        drop(&["-m", "addrtype", "--src-type", "LOCAL"]);
        drop(&["-m", "addrtype", "--dst-type", "LOCAL"]);
        partitioned
    }

    pub(super) fn end_partition(&self) {
        self.iptables(&["--flush", CHAIN]).ok();
    }

    /// Until kubelet has been heard from again, the node may yet be marked as not ready.
    fn await_contact(&self) {
        let namespace = "kube-node-lease".to_owned();
        let leases = Kubectl { namespace };
        let renewed = || leases.get(&["lease", &self.name])["spec"]["renewTime"].take();
        let before = renewed();
        eventually("kubelet is heard from", renewed, |time| *time != before);
        let node = format!("node/{}", self.name);
        leases.await_ready(&node);
        let taints = || leases.get(&[&node])["spec"]["taints"].take();
        eventually("the node takes pods", taints, serde_json::Value::is_null);
    }

    fn iptables(&self, arguments: &[&str]) -> Result<String, String> {
        let iptables = ["exec", &self.name, "iptables", "--wait"];
        shell::attempt("docker", &[&iptables, arguments].concat(), "")
    }
}
