//! The checks. Each is a pure function from the objects that it needs to a finding.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::ResourceExt;
use warmset_crds::Gpu;

use super::finding::Finding;
use super::finding::Verdict::{self, Failed, Warning};
use crate::cluster::{Kind, is_cordoned, is_ready};
use crate::terminal::{age, list_briefly, prefixed};

const OLDEST_KUBERNETES: (u32, u32) = (1, 31);
const RESOURCES: [&str; 4] = [
    "inferencejobs",
    "inferencetasks",
    "inferenceruntimes",
    "gpus",
];
const POLICIES: [&str; 4] = [
    "warmset-only-operator-makes-workers",
    "warmset-workers-stay-as-made",
    "warmset-no-commands-in-workers",
    "warmset-plugin-keeps-to-its-node",
];
/// A lease is timed by the leader's clock, which may differ from this machine's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);
const INSTALL: &str = "install the chart, or upgrade it to restore what is missing";

pub fn kubernetes(version: &Info, server: &str) -> Finding {
    // Some providers write "31+".
    let number = |text: &str| text.trim_end_matches('+').parse().unwrap_or(u32::MAX);
    let message = format!("{} at {server}", version.git_version);
    if (number(&version.major), number(&version.minor)) >= OLDEST_KUBERNETES {
        return Verdict::Ok.because(message);
    }
    let (major, minor) = OLDEST_KUBERNETES;
    let fix = format!("upgrade to Kubernetes {major}.{minor} or later");
    Failed.with_fix(message, fix)
}

/// A short list of the problems, if there are any.
fn any_of(problems: impl Iterator<Item = String>) -> Option<String> {
    let problems: Vec<_> = problems.collect();
    (!problems.is_empty()).then(|| list_briefly(&problems))
}

fn missing(wanted: &[&str], present: &[String]) -> Option<String> {
    let wanted = wanted.iter().map(ToString::to_string);
    any_of(wanted.filter(|name| !present.contains(name)))
}

pub fn resources(served: &[String]) -> Finding {
    match missing(&RESOURCES, served) {
        None => Verdict::Ok.because("warmset.dev/v1alpha1 is served"),
        Some(names) => Failed.with_fix(format!("the cluster lacks {names}"), INSTALL),
    }
}

/// `in_force` names the admission policies that exist and are bound.
pub fn policies(in_force: &[String]) -> Finding {
    match missing(&POLICIES, in_force) {
        None => Verdict::Ok.because(format!("all {} are in force", POLICIES.len())),
        Some(names) => Failed.with_fix(format!("tenant isolation needs {names}"), INSTALL),
    }
}

/// The pod's name and the reason that it cannot start, if it is stuck.
fn stuck(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let waiting = (containers.into_iter().flatten().flatten())
        .filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_deref())
        .filter(|it| !matches!(*it, "ContainerCreating" | "PodInitializing"));
    let conditions = status.conditions.iter().flatten();
    let unschedulable =
        conditions.filter_map(|it| it.reason.as_deref().filter(|it| *it == "Unschedulable"));
    let (namespace, reason) = (pod.namespace()?, waiting.chain(unschedulable).next()?);
    Some(format!("{namespace}/{} ({reason})", pod.name_any()))
}

/// Checks the pods of a Deployment or a `DaemonSet`.
fn readiness<K: Kind>(workload: &K, ready: i32, wanted: i32, pods: &[Pod]) -> Finding {
    let namespace = workload.namespace().unwrap_or_default();
    let counts = format!("{ready} of {wanted} pods are ready in {namespace}");
    let verdict = match ready {
        0 => Failed,
        _ if ready < wanted => Warning,
        _ => return Verdict::Ok.because(counts),
    };
    let name = format!("{}/{}", K::kind(&()).to_lowercase(), workload.name_any());
    let fix =
        format!("read `kubectl -n {namespace} describe {name}`, and its pods' Events and logs");
    let stuck = prefixed(": ", any_of(pods.iter().filter_map(stuck)));
    verdict.with_fix(counts + &stuck, fix)
}

pub fn operator(deployments: &[Deployment], pods: &[Pod]) -> Finding {
    match deployments {
        [] => Failed.with_fix("no namespace has its Deployment", INSTALL),
        [one] => {
            let ready = one.status.as_ref().and_then(|it| it.ready_replicas);
            let wanted = one.spec.as_ref().and_then(|it| it.replicas);
            readiness(one, ready.unwrap_or(0), wanted.unwrap_or(1), pods)
        }
        several => {
            let namespaces = any_of(several.iter().filter_map(ResourceExt::namespace));
            Failed.with_fix(
                "it is installed more than once".to_owned() + &prefixed(", in ", namespaces),
                "uninstall all but one, because they would book the same GPUs",
            )
        }
    }
}

pub fn leader(lease: Option<&Lease>, now: Timestamp) -> Finding {
    const FIX: &str = "read the operator's log. No job is placed until there is a leader";
    let spec = lease.and_then(|it| it.spec.clone()).unwrap_or_default();
    let holder = spec.holder_identity.filter(|it| !it.is_empty());
    let (Some(holder), Some(renewed), Some(seconds)) =
        (holder, spec.renew_time, spec.lease_duration_seconds)
    else {
        return Failed.with_fix("no replica of the operator is the leader", FIX);
    };
    if renewed.0.duration_until(now) <= SignedDuration::from_secs(seconds.into()) + CLOCK_SKEW {
        return Verdict::Ok.because(holder);
    }
    let age = age(renewed.0, now);
    Failed.with_fix(format!("{holder} last renewed its lease {age} ago"), FIX)
}

pub fn version(operator: &Deployment, own: &str) -> Finding {
    match operator.labels().get("app.kubernetes.io/version") {
        Some(theirs) if theirs != own => Warning.with_fix(
            format!("the installation is {theirs}, and this plugin is {own}"),
            format!("install version {theirs} of the plugin"),
        ),
        _ => Verdict::Ok.because(own),
    }
}

pub fn device_plugin(daemon_set: Option<&DaemonSet>, pods: &[Pod], classes: &[String]) -> Finding {
    let Some(daemon_set) = daemon_set else {
        return Failed.with_fix("no namespace has its DaemonSet", INSTALL);
    };
    let template = daemon_set.spec.clone().unwrap_or_default().template;
    let pod = template.spec.unwrap_or_default();
    if let Some(class) = pod.runtime_class_name.filter(|it| !classes.contains(it)) {
        let fix = "install NVIDIA's container toolkit, or fix the chart's devices.runtimeClassName";
        return Failed.with_fix(format!("there is no RuntimeClass named {class}"), fix);
    }
    let status = daemon_set.status.clone().unwrap_or_default();
    let (ready, wanted) = (status.number_ready, status.desired_number_scheduled);
    if wanted == 0 {
        let label = |(key, value)| format!("{key}={value}");
        let labels: Vec<_> = pod.node_selector.iter().flatten().map(label).collect();
        let command = format!("kubectl label node NODE {}", labels.join(" "));
        let fix =
            format!("run `{command}`, and add that node's taints to devicePlugin.tolerations");
        return Failed.with_fix("no node runs it", fix);
    }
    readiness(daemon_set, ready, wanted, pods)
}

/// Checks the nodes that have a device plugin's pod.
pub fn nodes(nodes: &[Node], plugins: &[Pod], gpus: &[Gpu]) -> Finding {
    let node_of = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
    let ours: HashSet<_> = plugins.iter().filter_map(node_of).collect();
    let with_gpus: HashSet<_> = gpus.iter().map(|gpu| &gpu.spec.node).collect();
    let problem = |node: &Node| {
        let name = node
            .metadata
            .name
            .as_ref()
            .filter(|it| ours.contains(*it))?;
        let capacity = node.status.as_ref().and_then(|it| it.capacity.as_ref());
        let problem = match capacity.and_then(|it| it.get("nvidia.com/gpu")) {
            _ if !is_ready(node) => "is not ready",
            _ if is_cordoned(node) => "is cordoned",
            _ if with_gpus.contains(name) => return None,
            Some(count) if count.0 != "0" => {
                "offers no GPU, and also lists nvidia.com/gpu: name Warmset's GPUs in devices.include"
            }
            _ => "offers no GPU: its device plugin's log says why",
        };
        Some(format!("{name} {problem}"))
    };
    match any_of(nodes.iter().filter_map(problem)) {
        None if ours.is_empty() => Failed.because("no node has a device plugin"),
        None => Verdict::Ok.because(format!("{} ready, with GPUs", ours.len())),
        Some(problems) => Warning.because(problems),
    }
}

pub fn gpus(gpus: &[Gpu]) -> Finding {
    if gpus.is_empty() {
        let fix = "check the nodes' drivers and devices.runtimeClassName. To try Warmset with no GPU, set devices.source to cpu";
        return Failed.with_fix("there are none", fix);
    }
    let problem = |gpu: &Gpu| {
        let problem = match &gpu.status {
            None => "no status yet",
            Some(it) if !it.state.takes_work() => it.reason.as_deref().unwrap_or("unhealthy"),
            Some(_) => gpu.spec.unschedulable.then_some("cordoned")?,
        };
        Some(format!("{} ({problem})", gpu.name_any()))
    };
    let out: Vec<_> = gpus.iter().filter_map(problem).collect();
    let counts = format!("{} of {} take work", gpus.len() - out.len(), gpus.len());
    let verdict = match out.len() {
        0 => return Verdict::Ok.because(counts),
        all if all == gpus.len() => Failed,
        _ => Warning,
    };
    let fix = "`kubectl warmset top` shows each fault, and `uncordon` or `clear` puts a GPU back";
    verdict.with_fix(format!("{counts}; not {}", list_briefly(&out)), fix)
}

pub fn workers(pods: &[Pod]) -> Finding {
    let fix = "`kubectl describe pod` names the image, Secret or PVC that is missing";
    match any_of(pods.iter().filter_map(stuck)) {
        None => Verdict::Ok.because(format!("{} in all, and none is stuck", pods.len())),
        Some(stuck) => Warning.with_fix(format!("cannot start: {stuck}"), fix),
    }
}

/// `events` are the operator's `InvalidSetting` Events.
pub fn settings(events: &[Event]) -> Finding {
    let fix = "set it through the chart, which validates its values";
    let latest = events.iter().max_by_key(|it| it.creation_timestamp());
    match latest.and_then(|it| it.message.as_ref()) {
        None => Verdict::Ok.because("the operator has not rejected any recently"),
        Some(message) => Warning.with_fix(format!("recently rejected: {message}"), fix),
    }
}

pub fn access(namespace: &str, may_run: bool, may_stream: bool) -> Finding {
    let run = format!("run jobs in {namespace}");
    let (message, role) = match (may_run, may_stream) {
        (true, true) => return Verdict::Ok.because(format!("you may {run}, and stream answers")),
        (true, false) => (format!("you may {run}, but not stream answers"), "stream"),
        (false, _) => (format!("you may not {run}"), "edit"),
    };
    let fix = format!("ask an admin to bind the role warmset-{role} to you there");
    Warning.with_fix(message, fix)
}
