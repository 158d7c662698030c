//! What the device plugin tells kubelet, and what a worker is given.

use std::collections::BTreeMap;

use serde_json::json;

use super::common::assert_unharmed;
use crate::harness::{
    Component, Job, Kubectl, Node, Tenant, User, assert_mentions, cordon_all_gpus_but,
    emulated_gpus, eventually, manifest, text,
};

pub fn the_node_shows_its_slot_and_its_resident_model(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let job = tenant.run("load", &model);
    let node = Node::of(job.gpu());

    let gpu = eventually(
        "the Gpu lists the model",
        || tenant.kubectl.get(&["gpu", job.gpu()]),
        |gpu| gpu["status"]["residentModels"][0]["uri"] == model,
    );
    assert_eq!(gpu["spec"]["holder"]["pod"], job.worker());
    eventually(
        "the node offers both",
        || node.offers(),
        |offers| ["gpu-0", "resident-model"].map(|name| offers.get(name)) == [Some(&1); 2],
    );

    tenant.kubectl.run(&["delete", "pod", job.worker()]);
    eventually(
        "the lease has gone with its worker, and only the disk has models",
        || tenant.kubectl.get(&["gpu", job.gpu()]),
        |gpu| {
            gpu["status"]["residentModels"][0]["tier"] == "Disk" && gpu["spec"]["holder"].is_null()
        },
    );
}

pub fn a_resident_model_cannot_be_allocated(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let job = tenant.run("load", &model);
    let node = Node::of(job.gpu());
    let is_listed = |offers: &BTreeMap<_, _>| offers.contains_key("resident-model");
    eventually("the node lists the model", || node.offers(), is_listed);

    let worker = &tenant.kubectl.get(&["pod", job.worker()])["spec"];
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "hopeful"},
        "spec": {
            "nodeName": node.name,
            "securityContext": worker["securityContext"],
            "containers": [{
                "name": "hopeful",
                "image": worker["containers"][0]["image"],
                "securityContext": worker["containers"][0]["securityContext"],
                "resources": {"limits": {"warmset.dev/resident-model": 1}},
            }],
        },
    });
    // Admission refuses it from anyone else.
    User::operator(tenant).send(&["create"], &pod).unwrap();

    let status = eventually(
        "kubelet has judged the pod",
        || tenant.kubectl.get(&["pod/hopeful"])["status"].take(),
        |status| status["phase"] != "Pending",
    );
    assert_eq!(status["reason"], "UnexpectedAdmissionError", "{status:#}");
    assert_mentions(text(&status["message"]), "create an InferenceJob");
}

pub fn with_no_driver_the_plugin_says_so_and_advertises_nothing(tenant: &Tenant) {
    let system = Kubectl::system();
    let plugins = Component::Plugin.pods();
    assert_eq!(plugins.len(), Node::all().len());
    for plugin in plugins {
        let log = || system.run(&["logs", text(&plugin["metadata"]["name"])]);
        let log = eventually("the plugin says so", log, |log| {
            log.contains("no NVIDIA driver")
        });
        assert_mentions(&log, "devices.source=cpu");
    }
    eventually("there is no Gpu", || system.list(&["gpus"]), Vec::is_empty);
    for node in Node::all() {
        eventually(
            "the node offers no device",
            || node.offers(),
            |offers| offers.keys().all(|name| name == "cached-model"),
        );
    }

    let (model, _) = tenant.publish("tiny");
    tenant.submit(&manifest("stranded", &model, &["Hello"]));
    let job = Job::once(&tenant.kubectl, "stranded", "waits", |job| {
        job.condition("Placed")["status"] == "False"
    });
    assert_mentions(text(&job.condition("Placed")["message"]), "no Gpu objects");
    for plugin in Component::Plugin.pods() {
        assert_eq!(plugin["status"]["containerStatuses"][0]["restartCount"], 0);
    }
}

pub fn a_job_runs_through_cuda_on_the_gpu_that_was_chosen(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    // The last of each node, since a mistake would most likely land on the first.
    for (node, gpus) in emulated_gpus() {
        let slot = gpus.len() - 1;
        let (chosen, uuid) = (format!("{}.{slot}", node.name), &gpus[slot].uuid);
        assert_eq!(
            tenant.kubectl.get(&["gpu", &chosen])["status"]["uuid"],
            *uuid
        );
        let _others_cordoned = cordon_all_gpus_but(&chosen);

        let job = tenant.run(&node.name, &model);

        assert_eq!(job.gpu(), chosen);
        assert_eq!(job.status["requests"]["completed"], 1);
        // The mock of CUDA shows only the GPUs that this variable names, as the runtime would.
        let (_, container) = tenant.container(&job);
        let environment = node.process_file(&container, "environ");
        assert_mentions(&environment, &format!("NVIDIA_VISIBLE_DEVICES={uuid}\0"));
        assert_mentions(&node.process_file(&container, "maps"), "libcuda.so");
        assert_mentions(
            &tenant.kubectl.run(&["logs", job.worker()]),
            "using Emulated GPU",
        );
        assert_unharmed(tenant, &job);
    }
}
