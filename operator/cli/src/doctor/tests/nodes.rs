use serde_json::{Value, json};

use super::cluster::SYSTEM;
use super::installation::healthy;
use super::samples::*;
use super::server::Server;
use crate::doctor::finding::Verdict::{Failed, Ok, Skipped, Warning};

const RELABEL: &str = "kubectl label --overwrite node a";
const POOL: &str = r#"--set-json 'autoscaling.pools=[{"name": "h100", "nodeSelector": {"pool": "h100"},
    "tolerations": [{"key": "sku", "operator": "Exists"}], "gpuMemory": "80Gi", "gpusPerNode": 8, "maxGpus": 8}]'"#;

#[test]
fn only_nodes_with_a_device_plugin_are_judged() {
    let mut down = node("c", "");
    down["status"]["conditions"] = json!([]);
    let mut server = Server::installed([node("a", ""), node("b", ""), down], "");
    server.add(node("d", ""));
    server.add_gpu("a.0", &json!({}));
    let report = server.doctor();
    report.finds("nodes", Warning, "c is not ready");
    let commands = report.finds("nodes", Warning, "no GPU on b");
    assert_eq!(commands, ["kubectl -n warmset-system logs device-plugin-b"]);
}

#[test]
fn a_gpu_node_that_lacks_only_the_label_is_named() {
    let opted_out = offering(node("b", "warmset.dev/enabled=false"), "nvidia.com/gpu", 1);
    let mut server = Server::installed([eks(), opted_out, node("cpu", "")], "");
    let commands = server
        .doctor()
        .finds("node selection", Warning, "GPU nodes a");
    assert_eq!(commands[0], format!("{RELABEL} warmset.dev/enabled=true"));
    server.helm(&commands[1]);
    server.doctor().passes("node selection");
    let on_purpose = Server::installed([eks()], "--set devicePlugin.nodeSelector.pool=inference");
    on_purpose.doctor().passes("node selection");
}

#[test]
fn the_fix_for_a_taint_keeps_the_tolerations_that_there_are() {
    let enabled = |node| labelled(node, "warmset.dev/enabled=true");
    let passing = tainted(
        node("b", ""),
        "node.kubernetes.io/unschedulable",
        "",
        "NoSchedule",
    );
    let nvidia = tainted(node("c", ""), "nvidia.com/gpu", "present", "NoSchedule");
    let mut server = Server::installed([aks(), passing, nvidia].map(enabled), "");
    server.helm(
        &server.doctor().finds(
            "taints",
            Warning,
            "keep the workers off a: sku=gpu:NoSchedule",
        )[0],
    );
    server.doctor().passes("taints");

    let in_pool = Server::installed([labelled(enabled(aks()), "pool=h100")], POOL);
    in_pool.doctor().passes("taints");

    let mut server = Server::installed([enabled(tainted(eks(), "team", "it's", "NoExecute"))], "");
    server.helm(
        &server
            .doctor()
            .finds("taints", Warning, "keep the device plugin off a")[0],
    );
    assert_eq!(
        server
            .doctor()
            .0
            .iter()
            .filter(|it| it.name == "taints")
            .count(),
        1
    );
}

#[test]
fn gpus_are_counted_by_health_by_why_they_are_withheld_and_by_mode() {
    let mut server = Server::installed([eks()], "");
    server.add_gpu("a.0", &json!({"state": "Unhealthy", "reason": "EccError"}));
    server.add_gpu(
        "b.0",
        &json!({"allocation": "Shared", "withheld": "Excluded"}),
    );
    server.add_gpu(
        "c.0",
        &json!({"allocation": "Shared", "withheld": "NotAllocatable"}),
    );
    server.doctor().finds("GPUs", Failed, "0 of 3");
    server.add_gpu("d.0", &json!({"allocation": "Dra"}));
    let report = server.doctor();
    report.finds("GPUs", Warning, "1 of 4 take work; not a.0 (EccError)");
    report.finds("withheld GPUs", Ok, "devices.exclude: b.0");
    assert!(report.finds("withheld GPUs", Warning, "c.0")[0].ends_with("spec.nodeName=c"));
    for modes in ["Exclusive on a", "Shared on b, c", "Dra on d"] {
        report.finds("allocation", Ok, modes);
    }
}

#[test]
fn a_node_whose_gpus_are_all_withheld_is_reported_in_its_plugins_words() {
    let mut server = Server::installed([eks()], "--set devices.allocation=exclusive");
    let words = "1 of the node's 1 GPUs are not offered: the node also lists nvidia.com/gpu";
    server.add(event("default/a", "GpusWithheld", words, 1));
    let report = server.doctor();
    report.finds("withheld GPUs", Warning, &format!("on a, {words}"));
    let commands = report.finds("nodes", Warning, "no GPU on a");
    assert!(commands[1].ends_with(r#"'devices.allocation="auto"'"#));
    server.add_gpu("a.0", &json!({"allocation": "Shared"}));
    server.doctor().passes("withheld GPUs");
}

#[test]
fn cluster_autoscaler_needs_nvidias_resource_on_a_labelled_node() {
    let bare = |node| offering(node, "nvidia.com/gpu", 0);
    let autoscaled = |node| {
        let status = object(
            "v1 ConfigMap",
            "kube-system/cluster-autoscaler-status",
            &json!({}),
        );
        Server::with([node, status]).doctor()
    };
    for (node, change) in [
        (
            labelled(gke(), "gke-no-default-nvidia-gpu-device-plugin=true"),
            "gke-no-default-nvidia-gpu-device-plugin-",
        ),
        (
            labelled(aks(), "nvidia.com/gpu.deploy.device-plugin=false"),
            "nvidia.com/gpu.deploy.device-plugin=true",
        ),
        (
            labelled(eks(), "k8s.amazonaws.com/accelerator=nvidia-l4"),
            "k8s.amazonaws.com/accelerator-",
        ),
    ] {
        let commands = autoscaled(bare(node)).finds("autoscaler", Warning, "counts a as unready");
        assert_eq!(commands, [format!("{RELABEL} {change}")]);
    }
    let mut new = bare(gke());
    new["metadata"]["creationTimestamp"] = json!(ago(1));
    for node in [
        gke(),
        new,
        labelled(bare(gke()), "cloud.google.com/gke-gpu-dra-driver=true"),
    ] {
        autoscaled(node).passes("autoscaler");
    }
    Server::with([bare(gke())]).doctor().passes("autoscaler");
}

#[test]
fn a_pool_may_be_empty_but_needs_shared_allocation_and_an_autoscaler_that_answers() {
    let mut server = Server::installed([], POOL);
    server.the("DaemonSet")["status"] = json!({});
    let placeholder = |minutes| {
        let mut pod = labelled(pod("placeholder", SYSTEM, "none"), "warmset.dev/pool=h100");
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": ago(minutes)});
        pod["status"] = json!({"conditions": [condition]});
        pod
    };
    server.add(placeholder(1));
    server.doctor().passes("");
    server.add(node("a", "pool=h100"));
    server.add_gpu("a.0", &json!({}));
    server
        .doctor()
        .finds("pools", Warning, "placeholders cannot run: a");
    server.add(placeholder(180));
    let commands = server
        .doctor()
        .finds("pools", Warning, "waited 3h for a node of h100");
    assert_eq!(
        commands,
        ["kubectl -n warmset-system describe pod placeholder-none"]
    );

    let exclusive = Server::installed([], &format!("{POOL} --set devices.allocation=exclusive"));
    exclusive
        .doctor()
        .finds("pools", Warning, "exclusive allocation");
}

fn dra(version: &str, node: Value) -> Server {
    let spec = json!({"spec": {"driver": "gpu.nvidia.com", "nodeName": "a"}});
    let slice = object(
        &format!("resource.k8s.io/{version} ResourceSlice"),
        "a-gpu",
        &spec,
    );
    let class = object(
        &format!("resource.k8s.io/{version} DeviceClass"),
        "gpu.nvidia.com",
        &json!({}),
    );
    Server::with([node, slice, class])
}

#[test]
fn the_dra_driver_needs_v1_its_class_cdi_and_the_node_to_itself() {
    let plain = || node("a", "");
    dra("v1", plain())
        .doctor()
        .finds("DRA", Ok, "the GPUs of a");
    dra("v1beta1", plain())
        .doctor()
        .finds("DRA", Warning, "resource.k8s.io/v1beta1");
    let twice = dra("v1", gpu_operator())
        .doctor()
        .finds("DRA", Warning, "two pods");
    assert_eq!(
        twice,
        [format!(
            "{RELABEL} nvidia.com/gpu.deploy.device-plugin=false"
        )]
    );

    let mut server = dra(
        "v1",
        running(plain(), "containerRuntimeVersion", "containerd://1.7.27"),
    );
    server.doctor().finds("DRA", Skipped, "enable_cdi");
    server.add(cluster_policy(&json!({})));
    server.doctor().finds("DRA", Ok, "");
    server.remove("DeviceClass");
    server.doctor().finds("DRA", Failed, "no DeviceClass");
    server.denied = vec!["deviceclasses"];
    server.doctor().finds("DRA", Skipped, "deviceclasses");

    let insisting = Server::installed([plain()], "--set devices.allocation=dra");
    insisting.doctor().finds("DRA", Warning, "publishes no GPU");
}

#[test]
fn time_slicing_and_mig_are_named_and_a_gb10_is_no_problem() {
    let operated = |labels| labelled(gpu_operator(), labels);
    let sliced = operated(
        "nvidia.com/gpu.sharing-strategy=time-slicing nvidia.com/device-plugin.config=sliced",
    );
    let single = operated(
        "nvidia.com/mig.config=all-1g.10gb nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
    );
    for (node, check, fix) in [
        (sliced, "GPU sharing", "a nvidia.com/device-plugin.config-"),
        (
            labelled(gke(), "cloud.google.com/gke-gpu-sharing-strategy=mps"),
            "GPU sharing",
            "a warmset.dev/enabled=false",
        ),
        (
            offering(node("a", ""), "nvidia.com/gpu.shared", 8),
            "GPU sharing",
            "a warmset.dev/enabled=false",
        ),
        (single, "MIG", "a nvidia.com/mig.config=all-disabled"),
        (
            offering(node("a", ""), "nvidia.com/mig-1g.10gb", 7),
            "MIG",
            "nvidia-smi -mig 0",
        ),
    ] {
        let commands = Server::with([node]).doctor().finds(check, Warning, " a");
        assert!(commands[0].ends_with(fix), "{commands:?}");
    }
    let mut server = healthy();
    server.add(event(
        "default/a",
        "GpusSkipped",
        "GPU 1 is in MIG mode",
        90,
    ));
    server.doctor().passes("");
    server.add(event("default/a", "GpusSkipped", "GPU 1 is in MIG mode", 1));
    server.doctor().finds("MIG", Warning, "on a");

    let spark = running(
        operated("nvidia.com/gpu.product=NVIDIA-GB10"),
        "architecture",
        "arm64",
    );
    let mut server =
        Server::installed([spark, cluster_policy(&json!({}))], &preset("gpu-operator"));
    server.add_gpu(
        "a.0",
        &json!({"product": "NVIDIA GB10", "allocation": "Shared"}),
    );
    let report = server.doctor();
    report.passes("");
    report.finds("GB10", Ok, "a.0 use the node's RAM");
}

#[test]
fn an_architecture_is_a_problem_if_there_is_no_image_for_it() {
    let on = |architecture| running(eks(), "architecture", architecture);
    Server::with([on("ppc64le")])
        .doctor()
        .finds("architectures", Warning, "no images for ppc64le");
    let mut server = Server::installed([on("arm64")], "");
    server.doctor().passes("architectures");
    let waiting = json!({"reason": "ErrImagePull", "message": "no match for platform in manifest"});
    server.the("Pod")["status"] = json!({"containerStatuses": [{"state": {"waiting": waiting}}]});
    server
        .doctor()
        .finds("architectures", Warning, "lack arm64");
}

#[test]
fn a_driver_upgrade_is_stalled_once_a_node_has_been_cordoned_for_long() {
    let labels = "nvidia.com/gpu-driver-upgrade-state=pod-deletion-required nvidia.com/gpu.deploy.client=paused-for-driver-upgrade";
    let upgrading = labelled(gpu_operator(), labels);
    let mut server = Server::installed(
        [upgrading.clone(), cluster_policy(&json!({}))],
        &preset("gpu-operator"),
    );
    server.doctor().passes("driver upgrade");
    *server.the("Node") = tainted(
        upgrading,
        "node.kubernetes.io/unschedulable",
        "",
        "NoSchedule",
    );
    server
        .doctor()
        .finds("driver upgrade", Warning, "no worker is there");
    server.add(pod("worker", "team", "a"));
    let commands = server
        .doctor()
        .finds("driver upgrade", Warning, "workers still have the GPUs");
    assert!(commands[0].starts_with("kubectl drain") && commands[0].ends_with("=worker a"));
    assert!(commands[1].contains(r#"{"podDeletion":{"deleteEmptyDir":true}}"#));

    server.the("DaemonSet")["spec"]["template"]["spec"]["affinity"].take();
    server
        .doctor()
        .finds("driver upgrade", Warning, "keeps the driver open on a");
}

#[test]
fn the_charts_images_of_vllm_and_sglang_need_driver_580() {
    let flags = format!(
        "{} --set runtimes.vllm.enabled=true,runtimes.sglang.enabled=true",
        preset("gpu-operator")
    );
    let mut server = Server::installed([gpu_operator()], &flags);
    server
        .doctor()
        .finds("runtimes", Ok, "vllm needs driver 580");
    *server.the("Node") = eks();
    server.doctor().finds("runtimes", Skipped, "no label gives");
    server.the("Node")["metadata"]["annotations"] =
        json!({"cloud.google.com/cuda.driver-version.major": "570"});
    let report = server.doctor();
    let fix = report
        .finds(
            "runtimes",
            Warning,
            "vllm needs driver 580, and it is older on a",
        )
        .remove(0);
    report.finds("runtimes", Warning, "sglang");
    server.helm(&format!(
        "{fix} {flags} --set runtimes.sglang.enabled=false"
    ));
    server.doctor().passes("runtimes");
}

#[test]
fn the_default_runtime_must_exist_unless_it_is_turned_off() {
    for (values, verdict, words) in [
        ("defaultRuntime=vllm", Ok, "go to vllm"),
        ("defaultRuntime=", Ok, "there is none"),
        ("runtimes.vllm.enabled=false", Ok, "there is none"),
        ("devices.source=cpu", Ok, "there is none"),
        (
            "devices.source=cpu,runtimes.vllm.image=vllm-cpu:1",
            Ok,
            "go to vllm",
        ),
        ("defaultRuntime=mine", Warning, "no such InferenceRuntime"),
    ] {
        let flags = format!("{} --set {values}", preset("gpu-operator"));
        let server = Server::installed([gpu_operator()], &flags);
        server.doctor().finds("routing", verdict, words);
    }
}
