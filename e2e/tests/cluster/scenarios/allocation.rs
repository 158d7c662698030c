//! Warmset beside NVIDIA's device plugin or DRA driver. Each scenario has one node's GPUs, and runs
//! with whichever of the two that node has.

use serde_json::{Value, json};
use warmset_mocks::nvml::{Event, Repair};

use super::gpu_jobs::{Jobs, assert_attempts};
use crate::harness::{Gpu, Job, Kubectl, Node, Nvidia, Tenant, assert_mentions, eventually, text};

pub fn a_job_runs_cold_then_warm_on_the_gpu_that_its_pod_was_given(tenant: &Tenant) {
    let (model, _) = tenant.publish("tiny");
    let cold = tenant.run("cold", &model);
    let warm = tenant.run("warm", &model);

    let starts = [&cold, &warm].map(|job| &job.attempt()["start"]);
    assert_eq!(starts, ["Cold", "Warm"]);
    assert_eq!(warm.worker(), cold.worker());
    let gpu = gpu_of(tenant, cold.worker());
    assert_eq!([cold.gpu(), warm.gpu()], [&gpu.name; 2]);
    gpu.once("lists the model", |it| {
        it["residentModels"][0]["uri"] == model
    });
    let offers = || gpu.node.offers();
    eventually("kubelet has the model", offers, |offers| {
        offers.contains_key("resident-model")
    });
}

pub fn a_pinned_job_gets_its_gpu_and_leaves_the_others_free(tenant: &Tenant) {
    let (jobs, gpus) = (Jobs::of(tenant), gpus(tenant));
    for (name, gpu) in [("last", gpus.last().unwrap()), ("first", &gpus[0])] {
        let job = jobs.succeeds(name, gpu);
        assert_attempts(&job, &[(gpu, "Succeeded")]);
        assert_eq!(gpu_of(tenant, job.worker()).name, gpu.name);
        await_no_blocker(&gpu.node);
    }
}

pub fn other_pods_share_the_node_and_get_a_workers_gpu_only_once_it_is_idle(tenant: &Tenant) {
    let (jobs, gpus) = (Jobs::of(tenant), gpus(tenant));
    let (ours, team) = (&gpus[0], tenant.neighbour());
    let held = jobs.hold("busy", &[ours]);

    let mut taken = start_pods(&team, gpus.len() - 1);
    taken.sort_by_key(|gpu| gpu.name.clone());
    assert_eq!(names(&taken), names(&gpus[1..]));
    submit_pod(&team, "waiting");
    let scheduled = || team.kubectl.get(&["pod/waiting"])["status"]["conditions"][0].clone();
    eventually("the last pod finds no GPU", scheduled, |condition| {
        condition["reason"] == "Unschedulable"
    });

    drop(held);
    assert_attempts(&tenant.succeeded("busy"), &[(ours, "Succeeded")]);
    assert_eq!(gpu_of(&team, "waiting").name, ours.name);

    jobs.submit("later", &gpus.iter().collect::<Vec<_>>());
    let later = jobs.reaches("later", "NoGpuAvailable");
    assert_mentions(message(&later), "pod");
    let freed = gpu_of(&team, "training-0");
    team.kubectl.run(&["delete", "pod", "training-0"]);
    assert_attempts(&tenant.succeeded("later"), &[(&freed, "Succeeded")]);
}

pub fn a_gpu_quota_of_zero_stops_a_job_until_it_is_raised(tenant: &Tenant) {
    let resource = match Node::of(tenant.first_gpu()).nvidia() {
        Some(Nvidia::DraDriver) => "gpu.nvidia.com.deviceclass.resource.k8s.io/devices",
        Some(Nvidia::DevicePlugin) | None => "requests.nvidia.com/gpu",
    };
    let set_quota = |gpus: &str| {
        tenant.submit(&json!({
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "gpus"},
            "spec": {"hard": {resource: gpus}},
        }));
        let hard = || tenant.kubectl.get(&["resourcequota/gpus"])["status"]["hard"].take();
        eventually("the quota is in force", hard, |hard| hard[resource] == gpus);
    };
    set_quota("0");
    let (jobs, gpus) = (Jobs::of(tenant), gpus(tenant));
    jobs.submit("limited", &gpus.iter().collect::<Vec<_>>());

    assert_mentions(
        message(&jobs.reaches("limited", "GpuQuotaExceeded")),
        "gpus",
    );
    let pods = tenant.kubectl.list(&["pods"]);
    assert!(pods.iter().all(|pod| pod["spec"]["nodeName"].is_null()));
    set_quota("1");
    tenant.succeeded("limited");
}

/// NVIDIA's catalogue says to reset the GPU after XID 109. Its device plugin ignores that XID, and
/// its DRA driver ignores them all.
pub fn an_xid_moves_the_job_off_a_gpu_that_nvidia_still_hands_out(tenant: &Tenant) {
    let (gpus, team) = (gpus(tenant), tenant.neighbour());
    let (broken, moved) = strike(tenant, 109);

    let taken = start_pods(&team, gpus.len() - 1);
    let holder = taken.iter().position(|gpu| gpu.name == broken.name);
    let holder = format!("training-{}", holder.expect("a pod has the broken GPU"));
    // The broken GPU is then the node's only free one, and a new worker must wait for another.
    team.kubectl.run(&["delete", "pod", &holder]);
    let newcomer = tenant.neighbour();
    let job = newcomer.run("new", &newcomer.publish("tiny").0);
    assert_eq!(job.gpu(), moved.name);
    assert_eq!(gpu_of(&newcomer, job.worker()).name, moved.name);
    await_no_blocker(&broken.node);
}

pub fn an_xid_moves_the_job_and_nvidias_plugin_withholds_the_gpu_until_it_restarts(
    tenant: &Tenant,
) {
    let (broken, _) = strike(tenant, 79);
    let (node, count) = (&broken.node, tenant.gpus.len());
    let counts = || node.nvidia_gpus();
    eventually("kubelet knows", counts, |it| *it == [count, count - 1]);

    broken.describe(|_| {});
    broken.clear_faults();
    broken.once("is healthy, but withheld", |status| {
        status["state"] != "Unhealthy" && status["withheld"] == "NotAllocatable"
    });
    let jobs = Jobs::of(tenant);
    jobs.submit("back", &[&broken]);
    jobs.reaches("back", "NoGpuAvailable");
    node.restart_nvidia_device_plugin();
    assert_attempts(&tenant.succeeded("back"), &[(&broken, "Succeeded")]);
}

pub fn work_goes_on_while_our_plugin_restarts(tenant: &Tenant) {
    let (jobs, gpus) = (Jobs::of(tenant), gpus(tenant));
    let gpu = gpus.last().unwrap();
    let held = jobs.hold("held", &[gpu]);

    let stopped = gpu.node.stop_plugin();
    drop((held, stopped));

    let job = tenant.succeeded("held");
    assert_attempts(&job, &[(gpu, "Succeeded")]);
    let next = jobs.succeeds("next", gpu);
    assert_eq!(next.attempt()["start"], "Warm");
    assert_eq!(gpu_of(tenant, job.worker()).name, gpu.name);
}

/// Sends an XID to a GPU in the middle of a job. Returns that GPU, and the one that finished the job.
fn strike(tenant: &Tenant, xid: u32) -> (Gpu, Gpu) {
    let (jobs, gpus) = (Jobs::of(tenant), gpus(tenant));
    let broken = &gpus[0];
    let _held = jobs.hold("moved", &gpus.iter().collect::<Vec<_>>());
    // With this, the GPU fails each probe.
    broken.describe(|card| card.repair = Repair::RemapPending);
    broken.send(Event::Xid(xid));

    let job = tenant.succeeded("moved");
    let spare = gpu_of(tenant, text(&job.begun().pop().unwrap()["worker"]));
    assert_ne!(spare.name, broken.name);
    assert_attempts(&job, &[(broken, "GpuUnhealthy"), (&spare, "Succeeded")]);
    let status = broken.once("has no pod", |status| status["allocatedTo"].is_null());
    assert_eq!(status["state"], "Unhealthy");
    (broken.clone(), spare)
}

pub(super) fn gpus(tenant: &Tenant) -> Vec<Gpu> {
    let all = Gpu::all().into_iter();
    all.filter(|gpu| tenant.gpus.contains(&gpu.name)).collect()
}

fn names(gpus: &[Gpu]) -> Vec<&str> {
    gpus.iter().map(|gpu| gpu.name.as_str()).collect()
}

fn message(job: &Job) -> &str {
    text(&job.condition("Complete")["message"])
}

/// The one GPU whose device node a pod has, once it runs. That `Gpu`'s status must name the pod.
#[track_caller]
fn gpu_of(tenant: &Tenant, pod: &str) -> Gpu {
    tenant.kubectl.await_ready(&format!("pod/{pod}"));
    let (node, container) = Node::running(&tenant.kubectl.get(&["pod", pod]));
    let mut visible = gpus(tenant);
    visible.retain(|gpu| node.has_path(&container, &gpu.device_node()));
    assert_eq!(visible.len(), 1, "{pod} has {:?}", names(&visible));
    let holder = json!({"namespace": tenant.kubectl.namespace, "pod": pod});
    visible[0].once(&format!("names {pod}"), |it| it["allocatedTo"] == holder);
    visible.remove(0)
}

fn submit_pod(team: &Tenant, name: &str) {
    for manifest in Node::of(team.first_gpu()).gpu_pod(name) {
        team.submit(&manifest);
    }
}

/// Starts `training-0` and so on, which each ask for one GPU. Returns the GPUs that they get.
fn start_pods(team: &Tenant, count: usize) -> Vec<Gpu> {
    let pods: Vec<_> = (0..count).map(|n| format!("training-{n}")).collect();
    for pod in &pods {
        submit_pod(team, pod);
    }
    pods.iter().map(|pod| gpu_of(team, pod)).collect()
}

fn await_no_blocker(node: &Node) {
    let on_node = format!("--field-selector=spec.nodeName={}", node.name);
    let blockers = || -> Vec<Value> {
        let pods = Kubectl::system().list(&["pods", &on_node]).into_iter();
        let names = pods.map(|mut pod| pod["metadata"]["name"].take());
        (names.filter(|name| text(name).starts_with("warmset-blocker-"))).collect()
    };
    eventually("no blocker is left", blockers, Vec::is_empty);
}
