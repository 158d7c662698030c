//! A real Prometheus on loopback, which scrapes pods through the API server.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;
use warmset_test_tools::program;

use super::assertions::text;
use super::kubectl::Kubectl;
use super::shell;

pub struct Prometheus {
    url: String,
    /// How many pods it scrapes.
    pub targets: usize,
    _processes: [Process; 2],
    folder: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl Prometheus {
    /// It scrapes what the `PodMonitor`s name, and evaluates a `PrometheusRule`.
    pub fn start(monitors: &[&Value], rules: &Value) -> Self {
        let (proxy, proxy_address) = start_proxy();
        let jobs: Vec<_> = (monitors.iter())
            .map(|monitor| scrape_config(monitor, &proxy_address))
            .collect();
        let targets = jobs.iter().filter_map(|j| j["static_configs"].as_array());
        let targets = targets.map(Vec::len).sum();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": jobs,
        });
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in [("prometheus.yml", &config), ("rules.yaml", &rules["spec"])] {
            fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        let free = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
        let address = free.unwrap();
        let server = Command::new(program("prometheus"))
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(&folder)
            .stderr(File::create(folder.path().join("log")).unwrap())
            .spawn();
        Self {
            url: format!("http://{address}"),
            targets,
            _processes: [Process(server.unwrap()), proxy],
            folder,
        }
    }

    /// Each series of the result with its labels, or why the query was refused.
    pub fn query(&self, query: &str) -> Result<Vec<(Value, f64)>, String> {
        let arguments = ["query", "instant", "--format=json", &self.url, query];
        let json = shell::attempt(program("promtool").to_str().unwrap(), &arguments, "")?;
        let samples: Vec<Value> = serde_json::from_str(&json).unwrap();
        let split = |mut it: Value| (it["metric"].take(), text(&it["value"][1]).parse().unwrap());
        Ok(samples.into_iter().map(split).collect())
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log"));
            eprintln!("\nThe log of Prometheus:\n{}", log.unwrap_or_default());
        }
    }
}

/// It has the admin's rights, so it passes on nothing but scrapes.
fn start_proxy() -> (Process, String) {
    let proxy = Command::new("kubectl")
        .args(["proxy", "--port=0"])
        .arg("--accept-paths=^/api/v1/namespaces/[^/]+/pods/[^/]+/proxy/metrics$")
        .stdout(Stdio::piped())
        .spawn();
    let mut proxy = Process(proxy.unwrap());
    let mut greeting = BufReader::new(proxy.0.stdout.as_mut().unwrap()).lines();
    let greeting = greeting.next().expect("the proxy starts").unwrap();
    let address = greeting.rsplit(' ').next().unwrap().to_owned();
    (proxy, address)
}

/// As the Prometheus Operator would write it, down to the `namespace` label of each target.
fn scrape_config(monitor: &Value, proxy: &str) -> Value {
    let namespace = text(&monitor["metadata"]["namespace"]).to_owned();
    let labels = monitor["spec"]["selector"]["matchLabels"].as_object();
    let labels: Vec<_> = (labels.unwrap().iter())
        .map(|(key, value)| format!("{key}={}", text(value)))
        .collect();
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let kubectl = Kubectl { namespace };
    let pods = kubectl.list(&["pods", &format!("--selector={}", labels.join(","))]);
    let staying = (pods.iter()).filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    let targets = staying.map(|pod| {
        let ports = pod["spec"]["containers"][0]["ports"].as_array().unwrap();
        let port = ports.iter().find(|port| port["name"] == endpoint["port"]);
        let port = &port.expect("the pod has the monitor's port")["containerPort"];
        let (namespace, name) = (&kubectl.namespace, text(&pod["metadata"]["name"]));
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/metrics");
        json!({
            "targets": [proxy],
            "labels": {"__metrics_path__": path, "namespace": namespace, "pod": name},
        })
    });
    json!({
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint["honorLabels"] == true,
        "static_configs": targets.collect::<Vec<_>>(),
    })
}
