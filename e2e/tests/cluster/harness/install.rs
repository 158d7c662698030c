//! The installed chart: its values, and its pods.

use std::net::SocketAddr;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::{Fault, Kubectl, Node, emulated_gpus, eventually, gpu, repository_file, shell, text};

const RELEASE: [&str; 2] = ["warmset", "--namespace=warmset-system"];

/// The values to go back to, while those of [`Devices::install_with`] stand.
static USUAL_VALUES: Mutex<Option<Value>> = Mutex::new(None);

/// What the device plugin finds.
#[derive(Clone, Copy)]
pub enum Devices {
    /// One on each node, as `cargo xtask up` leaves it.
    CpuSlots,
    /// It looks for GPUs, from the product's own images.
    NoDriver,
    /// It looks for GPUs, from images that have the mocks of NVML and CUDA.
    EmulatedGpus,
    /// Whatever it has. The scenario runs no job, or installs what it needs.
    Any,
}

impl Devices {
    /// Changes the chart's values if they differ, and waits until the nodes offer the devices.
    pub fn install(self) {
        self.install_with("");
    }

    /// The same, with more values, written as for `helm --set`. The next installation undoes them
    /// in its own upgrade, so scenarios that start with this are listed together, under `Any`.
    pub fn install_with(self, settings: &str) {
        let (source, registry) = match self {
            Self::Any => return,
            Self::CpuSlots => ("cpu", "localhost/warmset"),
            Self::NoDriver => ("nvml", "localhost/warmset"),
            Self::EmulatedGpus => ("nvml", "localhost/warmset-mocks"),
        };
        let slots: Vec<_> = match self {
            Self::CpuSlots => Node::all().into_iter().map(|node| (node, 1)).collect(),
            Self::NoDriver | Self::Any => Vec::new(),
            Self::EmulatedGpus => (emulated_gpus().into_iter())
                .inspect(|(node, gpus)| node.fit_gpus(gpus))
                .map(|(node, gpus)| (node, gpus.len()))
                .collect(),
        };
        offer(source, registry, settings);
        let workers = ["pods", "--all-namespaces", Component::Worker.selector()];
        let left = || -> Vec<_> {
            let pods = Kubectl::system().list(&workers).into_iter();
            pods.map(|mut pod| pod["metadata"]["name"].take()).collect()
        };
        eventually("the last workers have gone", left, Vec::is_empty);
        for (node, count) in slots {
            if matches!(self, Self::EmulatedGpus) {
                fix_gpus(&node, count);
            }
            await_slots(&node, count);
        }
    }
}

/// Upgrades, unless the release has these devices and these values already.
fn offer(source: &str, registry: &str, settings: &str) {
    let set_aside = USUAL_VALUES.lock().unwrap().clone();
    let is_usual = set_aside.is_none() && settings.is_empty();
    let mut usual = set_aside.unwrap_or_else(values);
    if usual["devices"]["source"] != source || usual["image"]["registry"] != registry {
        usual["devices"]["source"] = source.into();
        usual["image"]["registry"] = registry.into();
        // It counts only on a node that lists nvidia.com/gpu.
        usual["devices"]["include"] = json!([emulated_gpus()[0].1[1].uuid]);
        // A Degraded GPU stays so while a scenario looks at it, and a fixed one is soon probed.
        usual["health"] = json!({"degradedSeconds": 3600, "probeSeconds": 1});
        // So that each format is in use for a part of the suite.
        usual["logFormat"] = if source == "cpu" { "text" } else { "json" }.into();
    } else if is_usual {
        return;
    }
    *USUAL_VALUES.lock().unwrap() = Some(usual.clone());
    upgrade(&usual, settings);
    if settings.is_empty() {
        *USUAL_VALUES.lock().unwrap() = None;
    }
}

/// Sets chart values, written as for `helm --set`, for a part of a scenario.
pub fn override_values(settings: &str) -> Fault {
    upgrade(&values(), settings);
    Fault::until_dropped(|| {
        let options = ["--force-conflicts", "--wait"];
        shell::run("helm", &[&["rollback"], &RELEASE[..], &options].concat());
        await_rollouts();
    })
}

/// The objects of one of the chart's templates, which are not installed.
pub fn render_chart(template: &str, settings: &str) -> Vec<Value> {
    let (chart, only) = (
        repository_file("charts/warmset"),
        format!("templates/{template}"),
    );
    let options = [&chart, "--set", settings, "--show-only", &only];
    let yaml = shell::run("helm", &[&["template"], &RELEASE[..], &options].concat());
    let objects = yaml.split("\n---\n").map(serde_yaml::from_str);
    objects.collect::<Result<_, _>>().expect("helm prints YAML")
}

fn upgrade(values: &Value, settings: &str) {
    let chart = repository_file("charts/warmset");
    let options = ["--values=-", "--force-conflicts", "--wait"];
    let command = [
        &["upgrade"],
        &RELEASE[..],
        &[&chart, "--set", settings],
        &options,
    ]
    .concat();
    shell::attempt("helm", &command, &values.to_string()).expect("the release is upgraded");
    await_rollouts();
}

pub(super) fn await_rollouts() {
    let plugins = "daemonset/warmset-device-plugin";
    Kubectl::system().run(&["rollout", "status", plugins, "--timeout=3m"]);
    // Helm does not wait for these, and until they have gone one may lead with the old values.
    let is_leaving = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
    let leaving = || Component::Operator.pods().iter().any(is_leaving);
    eventually("the old operators have gone", leaving, |leaving| !leaving);
}

/// Undoes what the last scenario did to them, even one that was interrupted.
fn fix_gpus(node: &Node, count: usize) {
    let empty = r#"for lock in "$1"/GPU-*; do [ ! -s "$lock" ] || : >"$lock"; done"#;
    node.run(&["sh", "-c", empty, "sh", gpu::LOCKS]);
    let selector = format!("--field-selector=spec.node={}", node.name);
    let gpus = eventually(
        &format!("{} has {count} GPUs", node.name),
        || Kubectl::system().list(&["gpus", &selector]),
        |gpus| gpus.len() == count && gpus.iter().all(|gpu| gpu["status"]["uuid"].is_string()),
    );
    let names: Vec<_> = (gpus.iter().map(|gpu| text(&gpu["metadata"]["name"]))).collect();
    gpu::clear_faults(&names);
}

fn await_slots(node: &Node, count: usize) {
    let selector = format!("--field-selector=spec.node={}", node.name);
    let is_free = |gpu: &Value| gpu["status"]["state"] == "Idle" && gpu["spec"]["holder"].is_null();
    eventually(
        &format!("{} has {count} free Gpus", node.name),
        || Kubectl::system().list(&["gpus", &selector]),
        |gpus| gpus.len() == count && gpus.iter().all(is_free),
    );
    eventually(
        &format!("{} offers them", node.name),
        || node.offers(),
        |offers| (0..count).all(|slot| offers.contains_key(&format!("gpu-{slot}"))),
    );
}

pub fn values() -> Value {
    let json = shell::run(
        "helm",
        &[&["get", "values", "--output=json"], &RELEASE[..]].concat(),
    );
    serde_json::from_str(&json).expect("helm prints JSON")
}

/// The test hub's, on the nodes' gateway.
pub fn hub_address() -> SocketAddr {
    let address = text(&values()["hub"]["endpoint"]).replace("http://", "");
    address.parse().expect("the hub has an address and a port")
}

#[derive(Clone, Copy)]
pub enum Component {
    Operator,
    Plugin,
    Worker,
}

impl Component {
    pub fn selector(self) -> &'static str {
        match self {
            Self::Operator => "--selector=app.kubernetes.io/component=operator",
            Self::Plugin => "--selector=app.kubernetes.io/component=device-plugin",
            Self::Worker => "--selector=app.kubernetes.io/component=worker",
        }
    }

    /// Its pods in the chart's namespace.
    pub fn pods(self) -> Vec<Value> {
        Kubectl::system().list(&["pods", self.selector()])
    }

    /// One series, as in `name{label="value"}`, summed over the operator's replicas.
    pub fn scrape_operators(series: &str) -> f64 {
        let (system, pods) = (Kubectl::system(), Self::Operator.pods());
        let serving = (pods.iter()).filter(|pod| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        });
        let values = serving.filter_map(|pod| {
            let path = format!(
                "--raw=/api/v1/namespaces/{}/pods/{}:{}/proxy/metrics",
                system.namespace,
                text(&pod["metadata"]["name"]),
                pod["spec"]["containers"][0]["ports"][0]["containerPort"],
            );
            let page = system.run(&["get", &path]);
            let value = page.lines().find_map(|line| line.strip_prefix(series))?;
            Some(value.trim().parse::<f64>().unwrap())
        });
        values.sum()
    }

    pub fn stop_operator() -> Fault {
        Self::Operator.stop(
            "deployment/warmset-operator",
            r#"{"spec": {"replicas": 0}}"#,
            r#"{"spec": {"replicas": 2}}"#,
        )
    }

    pub fn stop_plugin() -> Fault {
        Self::Plugin.stop(
            "daemonset/warmset-device-plugin",
            r#"{"spec": {"template": {"spec": {"nodeSelector": {"stopped": "yes"}}}}}"#,
            r#"{"spec": {"template": {"spec": {"nodeSelector": {"stopped": null}}}}}"#,
        )
    }

    fn stop(self, workload: &'static str, stopping: &str, starting: &'static str) -> Fault {
        let patch = move |patch: &str| {
            Kubectl::system().run(&["patch", workload, "--type=merge", "--patch", patch]);
        };
        patch(stopping);
        let stopped = Fault::until_dropped(move || {
            patch(starting);
            Kubectl::system().run(&["rollout", "status", workload, "--timeout=3m"]);
        });
        eventually(
            &format!("{workload} has no pod"),
            || self.pods().len(),
            |&pods| pods == 0,
        );
        stopped
    }
}
