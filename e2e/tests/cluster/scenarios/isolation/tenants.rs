//! Two namespaces on the same GPUs.

use std::fs;

use serde_json::json;

use crate::harness::{Job, Pvc, Tenant, User, assert_mentions, text};
use crate::scenarios::common::pinned;

pub fn a_job_cannot_use_another_namespaces_secret_pvc_or_cache(owner: &Tenant) {
    let (private, folder) = owner.publish("private");
    fs::write(folder.with_extension("token"), "hf_owner").unwrap();
    let token = "--from-literal=HF_TOKEN=hf_owner";
    (owner.kubectl).run(&["create", "secret", "generic", "keys", token]);
    let pvc = Pvc::shared(owner, "models");
    pvc.copy(&folder, "private");

    let [first, second] = [owner.first_gpu(), owner.last_gpu()];
    let from_pvc = pinned("pvc", "pvc://models/private", second);
    let with_secret = |gpu| {
        let mut job = pinned("secret", &private, gpu);
        job["spec"]["secretName"] = json!("keys");
        job
    };
    owner.submit(&with_secret(first));
    owner.submit(&from_pvc);
    let other = owner.neighbour();
    let editor = User::with_role(&other, "edit");
    let fetched = owner.succeeded("secret");
    owner.succeeded("pvc");
    let cached = format!("/var/cache/warmset/v1/{}/private", owner.kubectl.namespace);
    assert!(worker_sees(owner, &fetched, &cached));

    let without_secret = pinned("cache", &private, first);
    for job in [&without_secret, &with_secret(second), &from_pvc] {
        editor.send(&["create"], job).unwrap();
    }
    other.showing("pvc", "ClaimNotFound");
    await_missing_secret(&other, "secret", "keys");
    // A hub does not tell a stranger that a private model exists.
    let denied = other.showing("cache", "ModelNotFound");
    // So it could not fall back on those files with the hub down, either.
    assert!(!worker_sees(&other, &denied, &cached));
}

/// Whether the job's worker sees `path`. Its only cache must be that of its namespace's UID.
#[track_caller]
fn worker_sees(tenant: &Tenant, job: &Job, path: &str) -> bool {
    let name = &tenant.kubectl.namespace;
    let namespace = tenant.kubectl.get(&["namespace", name]);
    let own = format!("/caches/{name}.{} ", text(&namespace["metadata"]["uid"]));
    let (node, container) = tenant.container(job);
    let mounts = node.process_file(&container, "mountinfo");
    assert_mentions(&mounts, &own);
    assert_eq!(mounts.matches("/caches").count(), 1, "{mounts}");
    node.has_path(&container, path)
}

#[track_caller]
fn await_missing_secret(tenant: &Tenant, job: &str, secret: &str) {
    let missing = format!("secret {secret:?} not found");
    Job::once(&tenant.kubectl, job, "misses its Secret", |job| {
        let message = job.condition("Complete")["message"].as_str();
        message.is_some_and(|message| message.contains(&missing))
    });
}
