//! What a node's plugin keeps off: other nodes' objects, and another plugin's GPUs.

use serde_json::{Value, json};

use crate::harness::{Gpu, Kubectl, Node, Tenant, User, assert_mentions, eventually, text};
use crate::scenarios::common::{assert_refused, pinned};
use crate::scenarios::held::WarmWorker;

const API: &str = "/apis/warmset.dev/v1alpha1";
const DRY: &str = "--dry-run=server";
const OWN_NODE: &str = "only what belongs to its own node";

/// The writes are dry runs, which pass through authorisation and admission like any other.
pub fn a_plugins_token_writes_only_for_its_own_node(tenant: &Tenant) {
    let warm = WarmWorker::start(tenant);
    let (here, there, gpu) = (&warm.node, &Node::control_plane(), tenant.last_gpu());
    let [own, other, unbound] = [Some(here), Some(there), None].map(User::plugin);
    // A frozen worker never finishes the job, and so its task stays.
    let _frozen = here.freeze(&warm.container);
    tenant.submit(&warm.short_job("held"));
    tenant.showing("held", "Assigned");
    let tasks = || tenant.kubectl.list(&["inferencetasks"]);
    let tasks = eventually("the job has one task", tasks, |tasks| tasks.len() == 1);
    let task = text(&tasks[0]["metadata"]["name"]);

    let gpu_path = format!("{API}/gpus/{gpu}");
    let namespace = &tenant.kubectl.namespace;
    let task_path = format!("{API}/namespaces/{namespace}/inferencetasks/{task}");
    for path in [&gpu_path, &task_path] {
        put_back(&own, path, "/status").unwrap();
        assert_refused(put_back(&other, path, "/status"), OWN_NODE);
        assert_refused(put_back(&own, path, ""), "cannot update resource");
    }
    assert_refused(put_back(&unbound, &gpu_path, "/status"), "its own pod");
    let delete = ["delete", "gpu", gpu, DRY];
    own.attempt(&delete).unwrap();
    assert_refused(other.attempt(&delete), OWN_NODE);

    let new = json!({
        "apiVersion": "warmset.dev/v1alpha1",
        "kind": "Gpu",
        "metadata": {"name": format!("{}.9", here.name)},
        "spec": {"node": here.name, "slot": 9},
    });
    let create = ["create", DRY];
    own.send(&create, &new).unwrap();
    assert_refused(other.send(&create, &new), OWN_NODE);
    for (part, field, value) in [
        ("metadata", "name", json!(format!("{}.9", there.name))),
        ("spec", "holder", json!({"namespace": "a", "pod": "b"})),
        ("spec", "weight", json!(1_000_000)),
    ] {
        let mut forged = new.clone();
        forged[part][field] = value;
        assert_refused(own.send(&create, &forged), "named <node>.<slot>");
    }

    let event = json!({
        "apiVersion": "events.k8s.io/v1",
        "kind": "Event",
        "metadata": {"name": "note", "namespace": "default"},
        "regarding": {"kind": "Node", "name": here.name},
        "eventTime": "2026-01-01T00:00:00.000000Z",
        "type": "Warning", "reason": "Said", "action": "Say",
        "reportingController": "test", "reportingInstance": "test",
    });
    own.send(&create, &event).unwrap();
    assert_refused(other.send(&create, &event), OWN_NODE);
}

/// Writes an object back as it is, again if it has changed meanwhile.
fn put_back(user: &User, path: &str, subresource: &str) -> Result<String, String> {
    let put = || {
        let object = Kubectl::system().run(&["get", "--raw", path]);
        let object: Value = serde_json::from_str(&object).unwrap();
        let target = format!("--raw={path}{subresource}?dryRun=All");
        user.send(&["replace", "--validate=false", &target], &object)
    };
    eventually("the write meets no other", put, |outcome| {
        !outcome
            .as_ref()
            .is_err_and(|why| why.contains("(Conflict)"))
    })
}

/// The chart's `devices.include` names the second GPU, and no other.
pub fn beside_nvidias_plugin_only_named_gpus_are_offered(tenant: &Tenant) {
    let gpus = Gpu::all();
    let [withheld, included, ..] = &gpus;
    let node = &included.node;
    let await_gpus = |wanted: &[Gpu]| {
        let wanted: Vec<_> = wanted.iter().map(|gpu| gpu.name.as_str()).collect();
        let names = ["get", "gpus", "--output=jsonpath={.items[*].metadata.name}"];
        let names = || Kubectl::system().run(&names);
        eventually("these Gpus exist", names, |it| *it == wanted.join(" "));
    };
    let namespace = "default".to_owned();
    let default = Kubectl { namespace };
    default.run(&["delete", "events", "--field-selector=reason=GpusWithheld"]);
    let events = || default.run(&["events", &format!("--for=node/{}", node.name)]);

    let nvidia_plugin = node.advertise_nvidia_gpus();
    await_gpus(&gpus[1..]);
    let (model, _) = tenant.publish("tiny");
    tenant.submit(&pinned("included", &model, &included.name));
    let offers = || node.offers();
    eventually("kubelet has the one GPU", offers, |offers| {
        !offers.contains_key("gpu-0") && offers.contains_key("gpu-1")
    });
    let events = eventually("an Event says why", events, |it| {
        it.contains("GpusWithheld")
    });
    assert_mentions(&events, "1 of the node's 2 GPUs are not offered");
    assert_mentions(&events, "devices.include");
    tenant.succeeded("included");

    drop(nvidia_plugin);
    await_gpus(&gpus);
    withheld.becomes("Idle");
}
