//! A busy worker downloads the next job's model.

use serde_json::{Value, json};

use super::common::{endless_job, pinned, running};
use crate::harness::{Job, Tenant, eventually};

pub fn the_next_jobs_model_is_downloaded_while_the_present_job_runs(tenant: &Tenant) {
    let (gpu, (model, _)) = (tenant.first_gpu(), tenant.publish("next"));
    let mut present = endless_job("present");
    present["spec"]["placement"] = json!({"gpus": [gpu]});
    tenant.submit(&present);
    running(tenant, "present");

    tenant.submit(&pinned("next", &model, gpu));
    let is_on_disk = |it: &Value| it["uri"] == model && it["tier"] == "Disk";
    let has_downloaded = |gpu: &Value| {
        let resident = gpu["status"]["residentModels"].as_array();
        resident.is_some_and(|all| all.iter().any(is_on_disk)) && gpu["spec"]["download"].is_null()
    };
    let get = || tenant.kubectl.get(&["gpu", gpu]);
    eventually("the next model is on the node's disk", get, has_downloaded);
    assert!(Job::get(&tenant.kubectl, "present").is("Running"));

    tenant.patch("present", &json!({"cancel": true}));
    tenant.succeeded("next");
}
