//! What `kubectl get` prints.

use serde_json::{Value, json};

pub fn job() -> Vec<Value> {
    let complete = |field| format!(r#".status.conditions[?(@.type=="Complete")].{field}"#);
    vec![
        column("Phase", "string", ".status.phase"),
        column("Model", "string", ".spec.model.uri"),
        column("Done", "integer", ".status.requests.completed"),
        column("Failed", "integer", ".status.requests.failed"),
        column("Total", "integer", ".status.requests.total"),
        column("GPU", "string", ".status.attempts[-1:].gpus[0]"),
        column("Reason", "string", &complete("reason")),
        age(),
        column("Error", "string", ".status.firstError"),
        wide("Runtime", "string", ".status.runtime.name"),
        wide("Adapter", "string", ".spec.model.adapter.uri"),
        wide("Priority", "string", ".spec.priority"),
        wide("Workers", "integer", ".status.progress.workers"),
        wide("Rate", "number", ".status.progress.requestsPerSecond"),
        wide("Finish", "string", ".status.progress.expectedFinish"),
        wide("Start", "string", ".status.attempts[-1:].start"),
        wide("Message", "string", &complete("message")),
    ]
}

pub fn task() -> Vec<Value> {
    vec![
        column("GPU", "string", ".spec.gpus[0]"),
        column("Worker", "string", ".spec.worker"),
        column("Stage", "string", ".status.stage"),
        column("First", "integer", ".spec.work.batch.step.run.range.first"),
        column("End", "integer", ".spec.work.batch.step.run.range.end"),
        age(),
    ]
}

pub fn gpu() -> Vec<Value> {
    vec![
        column("Product", "string", ".status.product"),
        column("State", "string", ".status.state"),
        column("Holder", "string", ".spec.holder.namespace"),
        column("Resident", "string", ".status.residentModels[*].uri"),
        age(),
        wide("Unschedulable", "boolean", ".spec.unschedulable"),
        wide("Weight", "integer", ".spec.weight"),
        wide("Worker", "string", ".spec.holder.pod"),
        wide("Allocation", "string", ".status.allocation"),
        wide("Pod", "string", ".status.allocatedTo.pod"),
        wide("UUID", "string", ".status.uuid"),
    ]
}

pub fn runtime() -> Vec<Value> {
    vec![
        column("Image", "string", ".spec.image"),
        column("Workloads", "string", ".spec.workloads"),
        column("Concurrency", "integer", ".spec.concurrency"),
        age(),
    ]
}

fn column(name: &str, type_: &str, json_path: &str) -> Value {
    json!({"name": name, "type": type_, "jsonPath": json_path})
}

fn age() -> Value {
    column("Age", "date", ".metadata.creationTimestamp")
}

/// Shown only with `-o wide`.
fn wide(name: &str, type_: &str, json_path: &str) -> Value {
    let mut column = column(name, type_, json_path);
    column["priority"] = json!(1);
    column
}
