//! Which models stay on a node between jobs, and in which tier.

use std::fs;

use serde_json::{Value, json};

use super::{SMOLLM2, assert_unharmed};
use crate::harness::{
    Component, Devices, Job, Kubectl, Node, Tenant, assert_mentions, eventually, manifest, text,
};

pub(super) const CACHES: &str = "/var/lib/warmset/v1/caches";

pub fn two_models_share_a_device_and_both_are_warm(tenant: &Tenant) {
    let gpu = first_gpu();
    let models = ["a", "b"].map(|name| tenant.publish(name).0);
    let jobs = [0, 1, 0, 1].map(|model| run_on(tenant, &gpu, &models[model]));

    let starts = jobs.each_ref().map(|job| text(&job.attempt()["start"]));
    assert_eq!(starts, ["Cold", "Cold", "Warm", "Warm"]);
    assert_eq!(jobs[0].worker(), jobs[3].worker());
    await_tiers(tenant, &gpu, &["a Gpu", "b Gpu"]);
    await_offer(&gpu, "resident-model", 2);
}

pub fn past_the_limit_a_model_is_evicted_to_disk(tenant: &Tenant) {
    Devices::CpuSlots.install_with("worker.maxResidentModels=1");
    let gpu = gpu_with_limit(1);
    let [a, b] = ["a", "b"].map(|name| tenant.publish(name).0);
    let first = run_on(tenant, &gpu, &a);
    run_on(tenant, &gpu, &b);
    await_tiers(tenant, &gpu, &["b Gpu", "a Disk"]);

    let node = Node::of(&gpu);
    let _hub_down = node.cut_off_hub();
    let again = run_on(tenant, &gpu, &a);
    assert_eq!(again.attempt()["start"], "Cold");
    assert_eq!(again.worker(), first.worker());

    tenant.kubectl.run(&["delete", "pod", again.worker()]);
    await_tiers(tenant, &gpu, &["a Disk", "b Disk"]);
    let is_listed = || node.offers().contains_key("cached-model");
    eventually("the node lists its cache", is_listed, |&listed| listed);
}

pub fn a_model_past_the_containers_limit_is_refused_and_evicts_nothing(tenant: &Tenant) {
    Devices::CpuSlots.install_with("worker.resources.limits.memory=200Mi");
    let gpu = first_gpu();
    let first = run_on(tenant, &gpu, &tenant.publish("tiny").0);

    let mut large = manifest("large", SMOLLM2, &["Hello"]);
    large["spec"]["placement"] = json!({"gpus": [gpu]});
    tenant.submit(&large);
    let large = Job::once(&tenant.kubectl, "large", "fails", |job| job.is("Failed"));
    let failed = large.condition("Failed");
    assert_eq!(failed["reason"], "HostOutOfMemory");
    assert_mentions(text(&failed["message"]), "282 MiB for 110% of its files");

    await_tiers(tenant, &gpu, &["tiny Gpu"]);
    assert_unharmed(tenant, &first);
}

pub fn a_gpu_parks_a_model_in_host_memory_and_wakes_it(tenant: &Tenant) {
    Devices::EmulatedGpus.install_with("worker.maxResidentModels=1");
    let gpu = gpu_with_limit(1);
    let [a, b] = ["a", "b"].map(|name| tenant.publish(name).0);
    let first = run_on(tenant, &gpu, &a);
    run_on(tenant, &gpu, &b);
    await_tiers(tenant, &gpu, &["b Gpu", "a Host"]);
    await_offer(&gpu, "parked-model", 1);

    let woken = run_on(tenant, &gpu, &a);
    assert_eq!(woken.answer(0), first.answer(0));
    await_tiers(tenant, &gpu, &["a Gpu", "b Host"]);
    assert_unharmed(tenant, &woken);
}

pub fn the_cache_keeps_to_its_budget_and_spares_what_is_in_use(tenant: &Tenant) {
    let published = ["a", "b", "c"].map(|name| tenant.publish(name));
    let files = fs::read_dir(&published[0].1).unwrap();
    let model_bytes: u64 = files
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    let two_and_a_half = model_bytes * 5 / 2 / 1000;
    Devices::CpuSlots.install_with(&format!("devicePlugin.cacheBudget={two_and_a_half}k"));
    let gpu = first_gpu();

    let jobs = [0, 1, 2, 0].map(|model| run_on(tenant, &gpu, &published[model].0));
    let on_disk = || {
        let models = format!("ls {CACHES}/{0}.*/v1/{0}", tenant.kubectl.namespace);
        Node::of(&gpu).run(&["sh", "-c", &models])
    };
    let plugins = ["logs", "--tail=-1", Component::Plugin.selector()];
    eventually(
        "the plugin has found the cache over its budget",
        || Kubectl::system().run(&plugins),
        |log| log.contains("more than devicePlugin.cacheBudget"),
    );
    assert_eq!(on_disk(), "a\nb\nc");

    tenant.kubectl.run(&["delete", "pod", jobs[3].worker()]);
    await_tiers(tenant, &gpu, &["a Disk", "c Disk"]);
    eventually("the rest is on disk", on_disk, |models| models == "a\nc");
}

pub fn a_deleted_namespace_loses_its_cache_even_while_the_plugin_is_down(tenant: &Tenant) {
    let gpu = first_gpu();
    let (model, _) = tenant.publish("tiny");
    let [deleted, reborn] = [Tenant::create(), Tenant::create()];
    for tenant in [&deleted, &reborn, tenant] {
        run_on(tenant, &gpu, &model);
    }
    let has_cache = |tenant: &Tenant| {
        let caches = Node::of(&gpu).run(&["ls", CACHES]);
        caches.contains(&format!("{}.", tenant.kubectl.namespace))
    };
    let system = Kubectl::system();

    system.run(&["delete", "namespace", &deleted.kubectl.namespace]);
    eventually("its cache has gone", || has_cache(&deleted), |has| !has);

    let stopped = Component::stop_plugin();
    system.run(&["delete", "namespace", &reborn.kubectl.namespace]);
    system.run(&["create", "namespace", &reborn.kubectl.namespace]);
    assert!(has_cache(&reborn));
    drop(stopped);
    await_tiers(&reborn, &gpu, &[]);
    eventually("its cache has gone", || has_cache(&reborn), |has| !has);
    assert!(has_cache(tenant));
}

pub(super) fn first_gpu() -> String {
    format!("{}.0", Node::all()[0].name)
}

fn gpu_with_limit(max_resident_models: u32) -> String {
    let gpu = first_gpu();
    eventually(
        "the Gpu shows the limit",
        || Kubectl::system().get(&["gpu", &gpu])["status"].take(),
        |status| status["maxResidentModels"] == max_resident_models,
    );
    gpu
}

/// A pinned job has nothing prefetched for it, so only the scenario moves models.
#[track_caller]
pub(super) fn run_on(tenant: &Tenant, gpu: &str, model: &str) -> Job {
    let name = format!("job-{}", tenant.kubectl.list(&["inferencejobs"]).len());
    let mut job = manifest(&name, model, &["Hello"]);
    job["spec"]["placement"] = json!({"gpus": [gpu]});
    tenant.submit(&job);
    let job = tenant.succeeded(&name);
    assert_eq!(job.gpu(), gpu);
    job
}

/// The name and the tier of each model that the `Gpu` lists for this tenant, in its order.
fn tiers(tenant: &Tenant, gpu: &str) -> Vec<String> {
    let gpu = tenant.kubectl.get(&["gpu", gpu]);
    let is_tenants = |model: &&Value| {
        let holder = &gpu["spec"]["holder"]["namespace"];
        *model.get("namespace").unwrap_or(holder) == tenant.kubectl.namespace
    };
    let describe = |model: &Value| {
        let (_, name) = text(&model["uri"]).rsplit_once('/').unwrap();
        format!("{name} {}", text(&model["tier"]))
    };
    let models = gpu["status"]["residentModels"].as_array().into_iter();
    models.flatten().filter(is_tenants).map(describe).collect()
}

#[track_caller]
pub(super) fn await_tiers(tenant: &Tenant, gpu: &str, wanted: &[&str]) {
    let what = format!("{gpu} lists {wanted:?}");
    eventually(&what, || tiers(tenant, gpu), |tiers| tiers == wanted);
}

#[track_caller]
fn await_offer(gpu: &str, resource: &str, count: u32) {
    eventually(
        &format!("the node offers {count} of {resource}"),
        || Node::of(gpu).offers(),
        |offers| offers.get(resource) == Some(&count),
    );
}
