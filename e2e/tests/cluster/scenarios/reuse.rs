//! Which jobs of a namespace may share a worker.

use std::collections::BTreeSet;

use serde_json::json;

use super::batches::files::{PVC, Store};
use super::common::pinned;
use crate::harness::{Job, Pvc, Tenant, text};

const SECRET: &str = "hub-token";

pub fn a_worker_runs_the_jobs_that_it_covers_and_shares_no_secret(tenant: &Tenant) {
    let (gpu, (model, _)) = (tenant.first_gpu(), tenant.publish("tiny"));
    let store = Store::Pvc(Pvc::shared(tenant, PVC));
    let batch = |name| {
        let mut job = store.job(name, &model, 2, 2);
        job["spec"]["placement"] = json!({"gpus": [gpu]});
        tenant.submit(&job);
        tenant.succeeded(name)
    };
    let inline = |name, secret: Option<&str>| {
        let mut job = pinned(name, &model, gpu);
        if let Some(secret) = secret {
            job["spec"]["secretName"] = json!(secret);
        }
        tenant.submit(&job);
        tenant.succeeded(name)
    };

    let first = batch("first-batch");
    let worker = each(&first, "worker");
    assert_eq!(worker.len(), 1, "{:#}", first.status);
    let later = [
        inline("first-inline", None),
        batch("second-batch"),
        inline("second-inline", None),
    ];
    for job in &later {
        assert_eq!(each(job, "worker"), worker);
        assert_eq!(each(job, "start"), ["Warm"].into(), "{:#}", job.status);
    }

    (tenant.kubectl).run(&["create", "secret", "generic", SECRET]);
    let has_secret = |job: &Job| {
        let pod = tenant.kubectl.get(&["pod", job.worker()]);
        pod["spec"].to_string().contains(SECRET)
    };
    let with_secret = inline("with-secret", Some(SECRET));
    assert!(!worker.contains(with_secret.worker()));
    assert!(has_secret(&with_secret));

    let plain = inline("plain", None);
    assert_ne!(plain.worker(), with_secret.worker());
    assert!(!has_secret(&plain));
}

/// The values of one field, over the attempts that have it.
fn each<'a>(job: &'a Job, field: &str) -> BTreeSet<&'a str> {
    let values = job.begun().into_iter().map(|attempt| &attempt[field]);
    values.filter(|it| !it.is_null()).map(text).collect()
}
