//! Each check, from the objects that it needs to its finding.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::ResourceExt;
use serde::Serialize;
use warmset_crds::Gpu;

use crate::terminal::{age, some_of};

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
/// A lease has the leader's time, and this machine's clock may differ from that.
const CLOCK_ALLOWANCE: SignedDuration = SignedDuration::from_mins(1);
const INSTALL: &str = "install the chart, or upgrade it to put back what is missing";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Jobs run, but something is amiss.
    Warning,
    /// Jobs cannot run, or not safely.
    Failed,
    /// This user may not read what the check needs.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Verdict {
    pub fn since(self, message: impl Into<String>) -> Finding {
        Finding {
            verdict: self,
            message: message.into(),
            fix: None,
        }
    }
}

impl Finding {
    fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }
}

pub fn kubernetes(version: &Info, server: &str) -> Finding {
    // Some providers write "31+".
    let number = |text: &str| text.trim_end_matches('+').parse().unwrap_or(u32::MAX);
    let message = format!("{} at {server}", version.git_version);
    if (number(&version.major), number(&version.minor)) >= OLDEST_KUBERNETES {
        return Verdict::Ok.since(message);
    }
    let (major, minor) = OLDEST_KUBERNETES;
    Verdict::Failed
        .since(message)
        .fix(format!("upgrade to Kubernetes {major}.{minor} or later"))
}

fn missing(wanted: &[&str], present: &[String]) -> Option<String> {
    let absent = wanted
        .iter()
        .filter(|name| present.iter().all(|it| it != *name));
    let absent: Vec<_> = absent.map(ToString::to_string).collect();
    (!absent.is_empty()).then(|| some_of(&absent))
}

pub fn resources(served: &[String]) -> Finding {
    match missing(&RESOURCES, served) {
        None => Verdict::Ok.since("warmset.dev/v1alpha1 is served"),
        Some(names) => Verdict::Failed
            .since(format!("the cluster lacks {names}"))
            .fix(INSTALL),
    }
}

/// Takes the policies that exist and are bound.
pub fn policies(in_force: &[String]) -> Finding {
    match missing(&POLICIES, in_force) {
        None => Verdict::Ok.since(format!("all {} are in force", POLICIES.len())),
        Some(names) => Verdict::Failed
            .since(format!("tenants are not kept apart without {names}"))
            .fix(INSTALL),
    }
}

/// Why a pod is not running, if it says.
fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let containers = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
        .flatten();
    let waiting =
        containers.filter_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    let unplaced = status
        .conditions
        .iter()
        .flatten()
        .filter_map(|it| it.reason.as_deref());
    let reason = (waiting.filter(|it| !matches!(*it, "ContainerCreating" | "PodInitializing")))
        .chain(unplaced.filter(|it| *it == "Unschedulable"))
        .next()?;
    Some(format!(
        "{}/{} ({reason})",
        pod.namespace()?,
        pod.name_any()
    ))
}

fn readiness(
    workload: &str,
    namespace: &str,
    (ready, wanted): (i32, i32),
    pods: &[Pod],
) -> Finding {
    let counts = format!("{ready} of {wanted} pods are ready in {namespace}");
    let verdict = match ready {
        0 => Verdict::Failed,
        _ if ready < wanted => Verdict::Warning,
        _ => return Verdict::Ok.since(counts),
    };
    let message = match &pods.iter().filter_map(trouble).collect::<Vec<_>>()[..] {
        [] => counts,
        troubled => format!("{counts}: {}", some_of(troubled)),
    };
    verdict.since(message).fix(format!(
        "read `kubectl -n {namespace} describe {workload}`, and its pods' Events and logs"
    ))
}

pub fn operator(deployments: &[Deployment], pods: &[Pod]) -> Finding {
    match deployments {
        [] => Verdict::Failed
            .since("no namespace has its Deployment")
            .fix(INSTALL),
        [one] => {
            let ready = one
                .status
                .as_ref()
                .and_then(|it| it.ready_replicas)
                .unwrap_or(0);
            let wanted = one.spec.as_ref().and_then(|it| it.replicas).unwrap_or(1);
            let name = format!("deployment/{}", one.name_any());
            readiness(
                &name,
                &one.namespace().unwrap_or_default(),
                (ready, wanted),
                pods,
            )
        }
        several => {
            let namespaces: Vec<_> = several.iter().filter_map(ResourceExt::namespace).collect();
            (Verdict::Failed.since(format!(
                "it is installed more than once, in {}",
                some_of(&namespaces)
            )))
            .fix("uninstall all but one: they would book the same GPUs")
        }
    }
}

pub fn leader(lease: Option<&Lease>, now: Timestamp) -> Finding {
    let held = lease.and_then(|lease| {
        let spec = lease.spec.as_ref()?;
        let holder = spec.holder_identity.as_ref().filter(|it| !it.is_empty())?;
        Some((
            holder,
            spec.renew_time.as_ref()?.0,
            spec.lease_duration_seconds?,
        ))
    });
    let message = match held {
        None => "no replica of the operator leads".to_owned(),
        Some((holder, renewed, seconds))
            if renewed.duration_until(now)
                > SignedDuration::from_secs(seconds.into()) + CLOCK_ALLOWANCE =>
        {
            format!("{holder} last renewed its lease {} ago", age(renewed, now))
        }
        Some((holder, ..)) => return Verdict::Ok.since(holder),
    };
    Verdict::Failed
        .since(message)
        .fix("no job is placed until one does: read the operator's log")
}

pub fn version(operator: &Deployment, own: &str) -> Finding {
    match operator.labels().get("app.kubernetes.io/version") {
        Some(theirs) if theirs != own => (Verdict::Warning.since(format!(
            "the installation is {theirs}, and this plugin {own}"
        )))
        .fix("install the plugin of the installation's version"),
        _ => Verdict::Ok.since(own),
    }
}

pub fn device_plugin(
    daemon_set: Option<&DaemonSet>,
    pods: &[Pod],
    runtime_classes: &[String],
) -> Finding {
    let Some(daemon_set) = daemon_set else {
        return Verdict::Failed
            .since("no namespace has its DaemonSet")
            .fix(INSTALL);
    };
    let template = daemon_set
        .spec
        .as_ref()
        .and_then(|it| it.template.spec.clone())
        .unwrap_or_default();
    if let Some(class) = template
        .runtime_class_name
        .filter(|it| !runtime_classes.contains(it))
    {
        return (Verdict::Failed.since(format!("there is no RuntimeClass named {class}"))).fix(
            "install NVIDIA's container toolkit, or fix the chart's devices.runtimeClassName",
        );
    }
    let status = daemon_set.status.clone().unwrap_or_default();
    if status.desired_number_scheduled == 0 {
        let labels = template
            .node_selector
            .iter()
            .flatten()
            .map(|(key, value)| format!("{key}={value}"));
        let labels = labels.collect::<Vec<_>>().join(" ");
        return Verdict::Failed.since("no node runs it").fix(format!(
            "run `kubectl label node NODE {labels}`, and add that node's taints to devicePlugin.tolerations"
        ));
    }
    let (name, namespace) = (
        format!("daemonset/{}", daemon_set.name_any()),
        daemon_set.namespace(),
    );
    let counts = (status.number_ready, status.desired_number_scheduled);
    readiness(&name, &namespace.unwrap_or_default(), counts, pods)
}

/// Judges the nodes that have a device plugin's pod.
pub fn nodes(nodes: &[Node], plugins: &[Pod], gpus: &[Gpu]) -> Finding {
    let ours: HashSet<_> = plugins
        .iter()
        .filter_map(|it| it.spec.as_ref()?.node_name.as_ref())
        .collect();
    let with_gpus: HashSet<_> = gpus.iter().map(|gpu| &gpu.spec.node).collect();
    let problem = |node: &Node| {
        let name = node.metadata.name.as_ref().filter(|it| ours.contains(it))?;
        let status = node.status.clone().unwrap_or_default();
        let is_ready = (status.conditions.iter().flatten())
            .any(|it| it.type_ == "Ready" && it.status == "True");
        let has_rival = (status.capacity.unwrap_or_default().get("nvidia.com/gpu"))
            .is_some_and(|it| it.0 != "0");
        let problem = match (with_gpus.contains(name), has_rival) {
            _ if !is_ready => "is not ready",
            _ if node
                .spec
                .as_ref()
                .is_some_and(|it| it.unschedulable == Some(true)) =>
            {
                "is cordoned"
            }
            (false, true) => {
                "offers no GPU, and also lists nvidia.com/gpu: name Warmset's in devices.include"
            }
            (false, false) => "offers no GPU: its device plugin's log says why",
            (true, _) => return None,
        };
        Some(format!("{name} {problem}"))
    };
    match &nodes.iter().filter_map(problem).collect::<Vec<_>>()[..] {
        [] if ours.is_empty() => Verdict::Failed.since("none has a device plugin"),
        [] => Verdict::Ok.since(format!("{} ready, with GPUs", ours.len())),
        problems => Verdict::Warning.since(some_of(problems)),
    }
}

pub fn gpus(gpus: &[Gpu]) -> Finding {
    let problem = |gpu: &Gpu| {
        let problem = match &gpu.status {
            None => "no status yet",
            Some(status) if !status.state.takes_work() => {
                status.reason.as_deref().unwrap_or("sick")
            }
            Some(_) => gpu.spec.unschedulable.then_some("cordoned")?,
        };
        Some(format!("{} ({problem})", gpu.name_any()))
    };
    let out: Vec<_> = gpus.iter().filter_map(problem).collect();
    let counts = format!("{} of {} take work", gpus.len() - out.len(), gpus.len());
    let verdict = match out.len() {
        _ if gpus.is_empty() => {
            return Verdict::Failed.since("there are none").fix(
                "check the nodes' drivers and devices.runtimeClassName. To try Warmset with no GPU, set devices.source to cpu",
            );
        }
        0 => return Verdict::Ok.since(counts),
        all if all == gpus.len() => Verdict::Failed,
        _ => Verdict::Warning,
    };
    (verdict.since(format!("{counts}; not {}", some_of(&out))))
        .fix("`kubectl warmset top` shows each fault, and `uncordon` or `clear` puts a GPU back")
}

pub fn workers(pods: &[Pod]) -> Finding {
    match &pods.iter().filter_map(trouble).collect::<Vec<_>>()[..] {
        [] => Verdict::Ok.since(format!("{} in all, and none is stuck", pods.len())),
        stuck => (Verdict::Warning.since(format!("cannot start: {}", some_of(stuck))))
            .fix("`kubectl describe pod` names the image, Secret or claim that is missing"),
    }
}

/// Takes the operator's `InvalidSetting` Events.
pub fn settings(events: &[Event]) -> Finding {
    let latest = events
        .iter()
        .max_by_key(|it| &it.metadata.creation_timestamp);
    match latest.and_then(|it| it.message.as_ref()) {
        None => Verdict::Ok.since("the operator has refused none lately"),
        Some(message) => (Verdict::Warning.since(format!("lately refused: {message}")))
            .fix("set it through the chart, which refuses bad values"),
    }
}

pub fn access(namespace: &str, may_run: bool, may_stream: bool) -> Finding {
    let (message, role) = match (may_run, may_stream) {
        (true, true) => {
            return Verdict::Ok.since(format!(
                "you may run jobs in {namespace}, and stream their answers"
            ));
        }
        (true, false) => (
            format!("you may run jobs in {namespace}, but their answers come only at the end"),
            "warmset-stream",
        ),
        (false, _) => (
            format!("you may not run jobs in {namespace}"),
            "warmset-edit",
        ),
    };
    Verdict::Warning
        .since(message)
        .fix(format!("have an admin bind the role {role} to you there"))
}
