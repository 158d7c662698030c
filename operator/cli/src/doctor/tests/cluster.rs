//! A cluster to examine, and what the doctor says about it.

use std::process::Command;
use std::sync::Arc;

use kube::Config;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use warmset_test_tools::program;

use super::samples::{ago, object, pod};
use super::server::Server;
use crate::cluster::Cluster;
use crate::doctor::finding::{Finding, Verdict};
use crate::doctor::{Check, examine, text};
use crate::fixtures::gpu;

pub const SYSTEM: &str = "warmset-system";
const RENDERED: [&str; 7] = [
    "ConfigMap",
    "DaemonSet",
    "Deployment",
    "InferenceRuntime",
    "ResourceQuota",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
];

/// Has a shell run a Helm command as `helm template`. The chart's schema refuses an unknown value.
fn render(command: &str) -> Vec<Value> {
    let (_, rest) = command.split_once(" warmset ").unwrap();
    let rest = rest.replace("--reset-then-reuse-values", "");
    let output = Command::new("sh")
        .args(["-c", &format!(r#""$HELM" template warmset {rest}"#)])
        .env("HELM", program("helm"))
        .env("REGISTRY", "registry.test")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command}: {complaint}");
    let documents = String::from_utf8(output.stdout).unwrap();
    let is_wanted = |it: &&str| {
        RENDERED
            .iter()
            .any(|kind| it.contains(&format!("\nkind: {kind}\n")))
    };
    let documents = documents.split("\n---").filter(is_wanted);
    documents
        .map(|it| serde_saphyr::from_str(it).unwrap())
        .collect()
}

impl Server {
    pub fn with(objects: impl IntoIterator<Item = Value>) -> Self {
        Self {
            version: "v1.34.1",
            objects: objects.into_iter().collect(),
            denied: Vec::new(),
            admission: Ok,
            created: Arc::default(),
        }
    }

    /// A healthy installation with these Helm flags, and a device plugin on each node. It has no GPU.
    pub fn installed(nodes: impl IntoIterator<Item = Value>, flags: &str) -> Self {
        let mut server = Self::with(nodes);
        let nodes = server.objects.iter().filter(|it| it["kind"] == "Node");
        let names = nodes.map(|it| it["metadata"]["name"].as_str().unwrap());
        let plugins: Vec<_> = names.map(|it| pod("device-plugin", SYSTEM, it)).collect();
        server.objects.extend(plugins);
        for plural in [
            "gpus",
            "inferencejobs",
            "inferenceruntimes",
            "inferencetasks",
        ] {
            let crd = json!({"spec": {"names": {"plural": plural}}});
            server.add(object(
                "apiextensions.k8s.io/v1 CustomResourceDefinition",
                plural,
                &crd,
            ));
        }
        let lease = json!({"spec": {"holderIdentity": "op-1", "leaseDurationSeconds": 3600, "renewTime": ago(0)}});
        server.add(object(
            "coordination.k8s.io/v1 Lease",
            "warmset-system/warmset-operator",
            &lease,
        ));
        server.add(object("node.k8s.io/v1 RuntimeClass", "nvidia", &json!({})));
        server.helm(&format!(
            "helm install warmset charts/warmset -n {SYSTEM} {flags}"
        ));
        server
    }

    /// Replaces the chart's objects. Unlike Helm, it does not reuse the last command's values.
    pub fn helm(&mut self, command: &str) {
        (self.objects)
            .retain(|it| it["metadata"]["labels"]["app.kubernetes.io/instance"].is_null());
        self.objects.extend(render(command));
        self.the("Deployment")["status"] = json!({"readyReplicas": 2});
        self.the("DaemonSet")["status"] =
            json!({"desiredNumberScheduled": 1, "currentNumberScheduled": 1, "numberReady": 1});
    }

    pub fn add(&mut self, object: Value) {
        self.objects.push(object);
    }

    pub fn add_gpu(&mut self, name: &str, status: &Value) {
        self.add(json!(gpu(name, &json!({}), status)));
    }

    /// The first object of a kind.
    pub fn the(&mut self, kind: &str) -> &mut Value {
        self.objects
            .iter_mut()
            .find(|it| it["kind"] == kind)
            .unwrap()
    }

    pub fn remove(&mut self, kind: &str) {
        self.objects.retain(|it| it["kind"] != kind);
    }

    /// Runs the doctor in the namespace `team`.
    #[tokio::main(flavor = "current_thread")]
    pub async fn doctor(&self) -> Report {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(Arc::new(self.clone()).serve(listener));
        let cluster = Cluster::new("team".to_owned(), Config::new(url.parse().unwrap()), None);
        Report(examine(&cluster.unwrap()).await.unwrap())
    }
}

pub struct Report(pub Vec<Check>);

impl Report {
    /// Asserts that a check has a finding with these words, and that Helm accepts its commands.
    #[track_caller]
    pub fn finds(&self, name: &str, verdict: Verdict, words: &str) -> Vec<String> {
        let mut all = self
            .0
            .iter()
            .filter(|it| it.name == name)
            .map(|it| &it.finding);
        let found = all.find(|it| it.verdict == verdict && it.message.contains(words));
        let Some(Finding { commands, .. }) = found else {
            panic!(
                "{name} does not find {verdict:?} {words:?} in\n{}",
                text(&self.0)
            );
        };
        let commands: Vec<_> = commands.iter().map(ToString::to_string).collect();
        for command in commands.iter().filter(|it| it.starts_with("helm ")) {
            render(command);
        }
        commands
    }

    /// Asserts that a check finds nothing but what is ok. The empty name stands for every check.
    #[track_caller]
    pub fn passes(&self, name: &str) {
        let mut all = self
            .0
            .iter()
            .filter(|it| name.is_empty() || it.name == name)
            // Several platforms do not label their nodes with the driver's version.
            .filter(|it| it.name == name || !it.finding.message.contains("gives the driver's"));
        assert!(
            all.all(|it| it.finding.verdict == Verdict::Ok),
            "{}",
            text(&self.0)
        );
    }
}
