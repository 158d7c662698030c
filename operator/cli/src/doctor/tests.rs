use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::version::Info;
use serde_json::{Value, json};

use super::checks::*;
use super::finding::Finding;
use super::finding::Verdict::{self, Failed, Ok, Warning};
use crate::fixtures::{NOW, gpu, parse};

#[track_caller]
fn assert_finds(finding: &Finding, verdict: Verdict, words: &str) {
    let said = format!(
        "{} {}",
        finding.message,
        finding.fix.as_deref().unwrap_or_default()
    );
    assert!(
        finding.verdict == verdict && said.contains(words),
        "{finding:?}"
    );
}

fn object<T: serde::de::DeserializeOwned>(name: &str, spec: &Value, status: &Value) -> T {
    let metadata = json!({"name": name, "namespace": "system", "labels": {"app.kubernetes.io/version": "0.2.0"}});
    parse(json!({"metadata": metadata, "spec": spec, "status": status}))
}

fn waiting_pod(reason: &str) -> Pod {
    let container = json!({"state": {"waiting": {"reason": reason}}});
    object(
        "pod",
        &json!({}),
        &json!({"containerStatuses": [container]}),
    )
}

#[test]
fn an_old_cluster_and_what_the_chart_should_have_put_there_fail() {
    let of = |minor: &str| Info {
        major: "1".into(),
        minor: minor.into(),
        ..Info::default()
    };
    assert_finds(&kubernetes(&of("31+"), ""), Ok, "");
    assert_finds(&kubernetes(&of("30+"), ""), Failed, "1.31 or later");
    assert_finds(
        &resources(&["gpus".into()]),
        Failed,
        "lacks inferencejobs, inferencetasks",
    );
    assert_finds(
        &policies(&[]),
        Failed,
        "warmset-only-operator-makes-workers",
    );
}

#[test]
fn an_operator_is_judged_by_its_ready_pods_its_number_and_its_version() {
    let with = |ready: i32| {
        object(
            "op",
            &json!({"replicas": 2}),
            &json!({"readyReplicas": ready}),
        )
    };
    assert_finds(&operator(&[with(2)], &[]), Ok, "2 of 2");
    assert_finds(&operator(&[with(1)], &[]), Warning, "1 of 2");
    let stuck = [waiting_pod("ImagePullBackOff")];
    assert_finds(
        &operator(&[with(0)], &stuck),
        Failed,
        "system/pod (ImagePullBackOff)",
    );
    assert_finds(
        &operator(&[with(2), with(2)], &[]),
        Failed,
        "more than once",
    );
    assert_finds(&operator(&[], &[]), Failed, "install the chart");
    assert_finds(&version(&with(2), "0.1.0"), Warning, "is 0.2.0");
}

#[test]
fn a_leader_must_have_renewed_its_lease_give_or_take_a_clock() {
    let renewed = |time: &str| {
        let spec = json!({"holderIdentity": "op-1", "leaseDurationSeconds": 15, "renewTime": time});
        leader(Some(&parse(json!({"spec": spec}))), NOW)
    };
    assert_finds(&renewed("2026-01-01T11:58:45.000000Z"), Ok, "op-1");
    assert_finds(&renewed("2026-01-01T11:58:44.000000Z"), Failed, "76s ago");
    assert_finds(&leader(None, NOW), Failed, "no replica");
}

#[test]
fn a_device_plugin_with_no_node_or_no_runtime_class_is_told_the_fix() {
    let pod =
        json!({"runtimeClassName": "nvidia", "nodeSelector": {"warmset.dev/enabled": "true"}});
    let unplaced = object("dp", &json!({"template": {"spec": pod}}), &json!({}));
    assert_finds(
        &device_plugin(Some(&unplaced), &[], &[]),
        Failed,
        "no RuntimeClass named nvidia",
    );
    let finding = device_plugin(Some(&unplaced), &[], &["nvidia".into()]);
    assert_finds(&finding, Failed, "label node NODE warmset.dev/enabled=true");
}

#[test]
fn only_nodes_with_a_device_plugin_are_judged() {
    let node = |name, ready, nvidia_gpus| {
        let status = json!({"conditions": [{"type": "Ready", "status": ready}], "capacity": {"nvidia.com/gpu": nvidia_gpus}});
        object(name, &json!({}), &status)
    };
    let all = [
        node("a", "True", "0"),
        node("b", "True", "8"),
        node("c", "False", "0"),
    ];
    let plugins = ["a", "b", "c"].map(|it| object("pod", &json!({"nodeName": it}), &json!({})));
    let offered = [gpu("a.0", &json!({}), &json!({}))];
    assert_finds(&nodes(&all, &plugins[..1], &offered), Ok, "1 ready");
    let finding = nodes(&all, &plugins, &offered);
    assert_finds(
        &finding,
        Warning,
        "b offers no GPU, and also lists nvidia.com/gpu",
    );
    assert_finds(&finding, Warning, "c is not ready");
}

#[test]
fn some_gpus_out_of_service_warn_and_all_of_them_fail() {
    let all = [
        gpu("a.0", &json!({"unschedulable": true}), &json!({})),
        gpu(
            "a.1",
            &json!({}),
            &json!({"state": "Unhealthy", "reason": "EccError"}),
        ),
        gpu("a.2", &json!({}), &json!({})),
    ];
    assert_finds(
        &gpus(&all),
        Warning,
        "1 of 3 take work; not a.0 (cordoned), a.1 (EccError)",
    );
    assert_finds(&gpus(&all[..2]), Failed, "0 of 2");
    assert_finds(&gpus(&[]), Failed, "devices.source");
}

#[test]
fn a_stuck_worker_and_a_refused_setting_warn() {
    assert_finds(
        &workers(&[waiting_pod("ContainerCreating")]),
        Ok,
        "none is stuck",
    );
    assert_finds(
        &workers(&[waiting_pod("ErrImagePull")]),
        Warning,
        "ErrImagePull",
    );
    let event = parse(json!({"message": "defaultPolicy is Quickest"}));
    assert_finds(&settings(&[event]), Warning, "Quickest");
}
