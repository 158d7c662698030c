//! What the operator and the plugins cost.
//!
//! The API server's request metrics do not say who asked. So a `FlowSchema` matches every write by
//! the chart's service accounts, and sends it where it would have gone anyway, to be counted.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::flowcontrol::v1::FlowSchema;
use kube::api::ListParams;
use kube::{Api, Client};
use serde_json::json;

use crate::api::{self, SYSTEM_NAMESPACE};
use crate::process::Process;
use crate::writes::Metrics;

const FLOW_SCHEMA: &str = "warmset-bench-writes";

pub async fn start_counting(client: &Client) -> Result<()> {
    stop_counting(client).await?;
    let accounts = format!("system:serviceaccounts:{SYSTEM_NAMESPACE}");
    let spec = json!({
        // As the built-in `service-accounts`, and just ahead of it.
        "matchingPrecedence": 8999,
        "priorityLevelConfiguration": {"name": "workload-low"},
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{
            "subjects": [{"kind": "Group", "group": {"name": accounts}}],
            "resourceRules": [{
                "verbs": ["create", "update", "patch", "delete", "deletecollection"],
                // Not the leader's Lease, which is renewed whatever the load.
                "apiGroups": ["", "events.k8s.io", "warmset.dev"],
                "resources": ["*"],
                "namespaces": ["*"],
                "clusterScope": true,
            }],
        }],
    });
    let manifest = json!({"metadata": {"name": FLOW_SCHEMA}, "spec": spec});
    api::create(&Api::<FlowSchema>::all(client.clone()), manifest).await?;
    Ok(())
}

pub async fn stop_counting(client: &Client) -> Result<()> {
    api::delete(&Api::<FlowSchema>::all(client.clone()), FLOW_SCHEMA).await
}

/// A running count of their writes.
pub fn writes(metrics: &Metrics) -> f64 {
    metrics.requests_in(FLOW_SCHEMA)
}

/// The highest peak among a component's pods.
pub async fn peak_mib(client: &Client, component: &str) -> Result<f64> {
    let selector = format!("app.kubernetes.io/component={component}");
    let pods = Api::<Pod>::namespaced(client.clone(), SYSTEM_NAMESPACE);
    let pods = pods.list(&ListParams::default().labels(&selector)).await?;
    let containers = (pods.into_iter()).filter_map(|pod| pod.status?.container_statuses?.pop());
    let peaks = containers.map(|container| {
        let uri = container.container_id.unwrap_or_default();
        let (_runtime, id) = uri.split_once("://").context("a pod has not started")?;
        Process::in_container(id)?.peak_mib()
    });
    let peaks: Vec<_> = peaks.collect::<Result<_>>()?;
    (peaks.into_iter().reduce(f64::max)).with_context(|| format!("the {component} has no pod"))
}
