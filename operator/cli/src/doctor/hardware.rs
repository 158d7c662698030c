//! The checks of the nodes' processors, GPUs and drivers.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;
use warmset_crds::{Gpu, InferenceRuntime};

use super::finding::Verdict::{self, Warning};
use super::finding::{Finding, Findings, Read};
use super::node::{self, ENABLED_LABEL, MIG_PREFIX, label, names, offered, system};
use super::platform::{self, ClusterPolicy};
use super::snapshot::{Snapshot, node_of};
use crate::shell::Command;
use crate::terminal::list_briefly;

const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// The states of the GPU Operator's upgrade in which it waits for a node's pods to leave.
const CLEARING: [&str; 4] = [
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "pod-restart-required",
];
/// The GPU Operator gives pods 5 minutes to leave, and building a driver takes a few more.
const UPGRADE_TIME: SignedDuration = SignedDuration::from_mins(15);
/// The images that are built for CUDA 13, from these versions on, unless their tag has a suffix.
const CUDA_13_IMAGES: [(&str, [u32; 3]); 2] = [("vllm-openai", [0, 29, 0]), ("sglang", [0, 5, 19])];
const CUDA_13_DRIVER: u32 = 580;

/// The GPU nodes, without those that an admin has left out.
fn gpu_nodes(snapshot: &Snapshot) -> Read<impl Iterator<Item = &Node>> {
    let nodes = snapshot.nodes.as_ref()?.iter();
    Ok(nodes.filter(|it| platform::has_gpus(it) && !node::is_left_out(it)))
}

fn leave_out(nodes: &[&Node]) -> Command {
    node::relabel(nodes, &format!("{ENABLED_LABEL}=false"))
}

/// Whether kubelet says that the pod's image was built for another architecture.
fn has_foreign_image(pod: &Pod) -> bool {
    let statuses = json!(pod.status.as_ref().map(|it| &it.container_statuses)).to_string();
    let signs = [
        "no match for platform",
        "no image found in",
        "exec format error",
    ];
    signs.iter().any(|it| statuses.contains(it))
}

pub fn architectures(snapshot: &Snapshot) -> Findings {
    let architecture = |node| Some(system(node)?.architecture.as_str());
    let mut findings = Vec::new();
    for (architecture, nodes) in node::group(gpu_nodes(snapshot)?, architecture) {
        if !ARCHITECTURES.contains(&architecture) {
            let message = format!(
                "Warmset has no images for {architecture}, which runs {}",
                names(&nodes)
            );
            findings.push(
                Warning
                    .because(message)
                    .fix("leave them out")
                    .run(leave_out(&nodes)),
            );
        }
    }
    let plugins = snapshot.plugin_pods()?;
    let is_affected = |it: &&Node| {
        plugins
            .get(&*it.name_any())
            .is_some_and(|it| has_foreign_image(it))
    };
    let affected = snapshot.nodes.as_ref()?.iter().filter(is_affected);
    for (architecture, nodes) in node::group(affected, architecture) {
        if ARCHITECTURES.contains(&architecture) {
            let message = format!(
                "the images lack {architecture}, which runs {}",
                names(&nodes)
            );
            let build = "TAG=multi-arch docker buildx bake --push operator device-plugin worker";
            let finding = Warning
                .because(message)
                .fix("export REGISTRY, and build them for both architectures");
            let upgrade = snapshot.release().set("image.tag", "multi-arch");
            findings.push(finding.run(Command::new(build)).run(upgrade));
        }
    }
    Ok(findings)
}

/// How NVIDIA's device plugin, or GKE's, hands out one GPU several times.
fn sharing_strategy(node: &Node) -> Option<&str> {
    let keys = [
        "nvidia.com/gpu.sharing-strategy",
        "cloud.google.com/gke-gpu-sharing-strategy",
    ];
    let named = keys
        .into_iter()
        .find_map(|key| label(node, key).filter(|it| *it != "none"));
    let is_renamed = offered(node).any(|it| it == "nvidia.com/gpu.shared");
    named.or(is_renamed.then_some("time-slicing"))
}

pub fn sharing(snapshot: &Snapshot) -> Findings {
    const CONFIG: &str = "nvidia.com/device-plugin.config";
    let key = |node| Some((sharing_strategy(node)?, label(node, CONFIG).is_some()));
    let groups = node::group(gpu_nodes(snapshot)?, key).into_iter();
    let findings = groups.map(|((strategy, has_own_config), nodes)| {
        let message = format!("the GPUs of {} are shared by {strategy}, and a worker needs a whole GPU", names(&nodes));
        if has_own_config {
            let fix = "give those nodes the default settings of NVIDIA's device plugin";
            return Warning.because(message).fix(fix).run(node::relabel(&nodes, &format!("{CONFIG}-")));
        }
        let fix = "turn sharing off in the settings of the nodes' device plugin or pool, or leave them out";
        Warning.because(message).fix(fix).run(leave_out(&nodes))
    });
    Ok(findings.collect())
}

fn has_mig(node: &Node) -> bool {
    offered(node).any(|it| it.starts_with(MIG_PREFIX))
        || label(node, "nvidia.com/gpu.product").is_some_and(|it| it.contains("-MIG-"))
        || label(node, "cloud.google.com/gke-gpu-partition-size").is_some()
}

pub fn mig(snapshot: &Snapshot) -> Findings {
    const CONFIG: &str = "nvidia.com/mig.config";
    // A node with no GPU label shows MIG only through the device plugin's Event.
    let (nodes, skipped) = (
        snapshot.nodes.as_ref()?,
        snapshot.node_warnings("GpusSkipped"),
    );
    let is_skipped = |it: &Node| {
        skipped
            .as_ref()
            .is_ok_and(|all| all.contains_key(&*it.name_any()))
    };
    let nodes = nodes.iter().filter(|it| !node::is_left_out(it));
    let key = |node| {
        let config = label(node, CONFIG);
        let is_on = has_mig(node) || is_skipped(node) && config != Some("all-disabled");
        is_on.then_some(config.is_some())
    };
    let findings = node::group(nodes, key).into_iter().map(|(is_managed, nodes)| {
        let finding = Warning.because(format!("Warmset skips the GPUs that are in MIG mode on {}", names(&nodes)));
        if is_managed {
            let fix = "to use them, turn MIG off. That stops the pods that use those nodes' GPUs";
            return finding.fix(fix).run(node::relabel(&nodes, &format!("{CONFIG}=all-disabled")));
        }
        let fix = "to use them, turn MIG off in the node pool, or run this on each node once its GPUs are idle";
        finding.fix(fix).run(Command::new("sudo nvidia-smi -mig 0"))
    });
    let mut findings: Vec<_> = findings.collect();
    findings.extend(skipped.err().map(|it| it.0));
    Ok(findings)
}

/// There is nothing to fix, but an admin should know.
pub fn unified_memory(snapshot: &Snapshot) -> Findings {
    let is_gb10 = |it: &&Gpu| {
        it.status
            .as_ref()
            .is_some_and(|it| it.product.contains("GB10"))
    };
    let gpus = snapshot.gpus.as_ref()?.iter().filter(is_gb10);
    let gpus: Vec<_> = gpus.map(ResourceExt::name_any).collect();
    let message = format!(
        "models on {} use the node's RAM, which Kubernetes does not count, so keep large pods away",
        list_briefly(&gpus)
    );
    let finding = (!gpus.is_empty()).then(|| Verdict::Ok.because(message));
    Ok(finding.into_iter().collect())
}

pub fn driver_upgrade(snapshot: &Snapshot) -> Findings {
    let has_waited = |node: &Node| {
        let mut taints = node.spec.iter().flat_map(|it| &it.taints).flatten();
        let cordon = taints.find(|it| it.key == "node.kubernetes.io/unschedulable");
        let since = cordon.and_then(|it| it.time_added.as_ref());
        since.is_some_and(|it| it.0.duration_until(snapshot.now) > UPGRADE_TIME)
    };
    let has_failed = |node: &&Node| label(node, UPGRADE_STATE) == Some("upgrade-failed");
    let is_stalled = |node: &&Node| {
        has_failed(node)
            || label(node, UPGRADE_STATE).is_some_and(|it| CLEARING.contains(&it))
                && has_waited(node)
    };
    let mut findings = Vec::new();
    let is_paused = |node: &&Node| {
        let mut labels = node.labels().iter();
        labels.any(|(key, value)| {
            key == "nvidia.com/gpu.deploy.client" && value.starts_with("paused-")
        })
    };
    let held: Vec<_> = snapshot
        .selected_nodes()?
        .into_iter()
        .filter(is_paused)
        .collect();
    if !held.is_empty() {
        let message = format!(
            "the device plugin keeps the driver open on {}, which the GPU Operator has paused",
            names(&held)
        );
        let fix = "upgrade the chart, whose device plugin leaves such a node";
        findings.push(
            Warning
                .because(message)
                .fix(fix)
                .run(snapshot.release().upgrade()),
        );
    }

    let stalled: Vec<_> = gpu_nodes(snapshot)?.filter(is_stalled).collect();
    if stalled.is_empty() {
        return Ok(findings);
    }
    let workers = snapshot.pods("worker")?;
    let has_worker = |node: &&Node| {
        workers
            .iter()
            .any(|it| node_of(it) == node.metadata.name.as_deref())
    };
    let (occupied, clear): (Vec<&Node>, Vec<&Node>) = stalled.into_iter().partition(has_worker);
    if !occupied.is_empty() {
        let drain = "kubectl drain --delete-emptydir-data --pod-selector app.kubernetes.io/name=warmset,app.kubernetes.io/component=worker";
        let drain = Command::new(drain).args(occupied.iter().map(|it| it.name_any()));
        // A worker of an external runtime has an emptyDir, and by default such a pod is not evicted.
        let keeps = |it: &ClusterPolicy| {
            *it.get("/spec/driver/upgradePolicy/podDeletion/deleteEmptyDir") != true
        };
        let patch = json!({"spec": {"driver": {"upgradePolicy": {"podDeletion": {"deleteEmptyDir": true}}}}});
        let allow = ClusterPolicy::of(snapshot)?
            .filter(keeps)
            .map(|it| it.patch("--type=merge", &patch));
        let failed: Vec<_> = occupied.iter().copied().filter(has_failed).collect();
        let retry = format!("{UPGRADE_STATE}=upgrade-required");
        findings.push(
            Warning
                .because(format!("it is stalled on {}, where workers still have the GPUs", names(&occupied)))
                .fix("evict the workers, whose jobs continue elsewhere, and let the GPU Operator do so in future")
                .run(drain)
                .run_all(allow)
                .run_all((!failed.is_empty()).then(|| node::relabel(&failed, &retry))),
        );
    }
    if let Some(first) = clear.first() {
        let message = format!(
            "it is stalled on {}, although no worker is there",
            names(&clear)
        );
        let describe = Command::new("kubectl describe node").arg(first.name_any());
        findings.push(
            Warning
                .because(message)
                .fix("read the node's Events")
                .run(describe),
        );
    }
    Ok(findings)
}

fn needs_cuda_13(image: &str) -> bool {
    let (repository, tag) = image.rsplit_once(":v").unwrap_or_default();
    let version: Option<Vec<u32>> = tag.split('.').map(|it| it.parse().ok()).collect();
    CUDA_13_IMAGES.iter().any(|(name, first)| {
        repository.rsplit('/').next() == Some(name) && version.as_deref() >= Some(first)
    })
}

/// The driver's branch, if GPU Feature Discovery or GKE has recorded it.
fn driver(node: &Node) -> Option<u32> {
    let on_gke = node
        .annotations()
        .get("cloud.google.com/cuda.driver-version.major");
    let labels = [
        "nvidia.com/cuda.driver-version.major",
        "nvidia.com/cuda.driver.major",
    ];
    let labelled = labels.into_iter().find_map(|key| label(node, key));
    labelled.or(on_gke.map(String::as_str))?.parse().ok()
}

pub fn default_runtime(snapshot: &Snapshot) -> Findings {
    let Some(name) = snapshot
        .setting("defaultRuntime")?
        .filter(|it| !it.is_empty())
    else {
        return Ok(vec![Verdict::Ok.because(
            "there is none, so a job must name a runtime if the built-in engine cannot run it",
        )]);
    };
    let uses = format!("jobs that the built-in engine cannot run go to {name}");
    let mut runtimes = snapshot.runtimes.as_ref()?.iter();
    Ok(vec![if runtimes.any(|it| it.name_any() == name) {
        Verdict::Ok.because(uses)
    } else {
        Warning
            .because(format!(
                "{uses}, and wait because there is no such InferenceRuntime"
            ))
            .fix("create it, or name another")
            .run(snapshot.release().set("defaultRuntime", "vllm"))
    }])
}

pub fn runtimes(snapshot: &Snapshot) -> Findings {
    let runtimes = snapshot.runtimes.as_ref()?.iter();
    let runtimes: Vec<&InferenceRuntime> = runtimes
        .filter(|it| needs_cuda_13(&it.spec.runtime.image))
        .collect();
    if runtimes.is_empty() || snapshot.plugin_flag("--source")? == Some("cpu") {
        return Ok(Vec::new());
    }
    let is_old = |node| Some(driver(node).map(|it| it < CUDA_13_DRIVER));
    let nodes = node::group(snapshot.selected_nodes()?, is_old);
    let findings = runtimes.into_iter().map(|runtime| {
        let name = runtime.name_any();
        let needs = format!("{name} needs driver {CUDA_13_DRIVER}");
        let finding = match (nodes.get(&Some(true)), nodes.get(&None)) {
            (Some(old), _) => {
                Warning.because(format!("{needs}, and it is older on {}", names(old)))
            }
            (None, Some(unknown)) => Finding::not_checked(&format!(
                "{needs}, and no label gives the driver's version on {}",
                names(unknown)
            )),
            (None, None) => {
                return Verdict::Ok.because(format!("{needs}, and no node has an older one"));
            }
        };
        let image = format!("{}-cu129", runtime.spec.runtime.image);
        let command = if runtime.labels().contains_key("app.kubernetes.io/instance") {
            let path = format!("runtimes.{}.image", name.replace('.', r"\."));
            snapshot.release().set(&path, image)
        } else {
            let patch = Command::new("kubectl patch inferenceruntime").arg(name);
            patch
                .words("--type=merge -p")
                .arg(json!({"spec": {"image": image}}))
        };
        finding
            .fix("with an older driver, use its build for CUDA 12")
            .run(command)
    });
    Ok(findings.collect())
}
