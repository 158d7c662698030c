//! A job whose worker cannot start takes nothing from another team.

use serde_json::json;

use super::common::pinned;
use crate::harness::{Job, Tenant, assert_mentions, text};

pub fn stuck_jobs_give_up_every_gpu_and_run_once_their_secret_exists(tenant: &Tenant) {
    let (other, model) = (tenant.neighbour(), tenant.publish("tiny").0);
    let gpus = &tenant.gpus;
    let names: Vec<_> = (0..gpus.len()).map(|n| format!("keyless-{n}")).collect();
    for (name, gpu) in names.iter().zip(gpus) {
        let mut job = pinned(name, &model, gpu);
        job["spec"]["secretName"] = json!("forgotten");
        tenant.submit(&job);
    }
    for name in &names {
        let is_placed = |job: &Job| job.status["attempts"].is_array();
        Job::once(&tenant.kubectl, name, "is placed", is_placed);
    }
    other.run("healthy", &other.publish("tiny").0);

    let stuck = tenant.showing(&names[0], "WorkerStuck");
    assert_mentions(text(&stuck.condition("Complete")["message"]), "forgotten");
    tenant.patch(&names[1], &json!({"cancel": true}));
    tenant.showing(&names[1], "Cancelled");
    (tenant.kubectl).run(&["create", "secret", "generic", "forgotten"]);
    tenant.succeeded(&names[0]);
}

pub fn a_warm_worker_survives_a_job_that_its_quota_refuses(tenant: &Tenant) {
    let other = tenant.neighbour();
    let model = other.publish("tiny").0;
    let warm = other.run("cold", &model);
    (tenant.kubectl).run(&["create", "quota", "none", "--hard=pods=0"]);
    let is_in_force = "--for=jsonpath={.status.hard.pods}=0";
    tenant.kubectl.run(&["wait", "quota/none", is_in_force]);

    tenant.submit(&pinned("refused", &tenant.publish("tiny").0, warm.gpu()));
    let refused = tenant.showing("refused", "WorkerRefused");
    let message = text(&refused.condition("Complete")["message"]);
    assert_mentions(message, "exceeded quota");
    other.submit(&pinned("warm", &model, warm.gpu()));
    assert_eq!(other.succeeded("warm").worker(), warm.worker());

    tenant.kubectl.run(&["delete", "quota", "none"]);
    tenant.succeeded("refused");
}
