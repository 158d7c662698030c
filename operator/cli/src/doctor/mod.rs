//! `kubectl warmset doctor`: checks an installation, and changes nothing.
//!
//! This file fetches the objects, and [`checks`] judges them.

mod checks;
mod finding;
#[cfg(test)]
mod tests;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use self::finding::{Finding, Verdict};
use crate::cluster::{ApiError, Cluster, Kind};
use crate::exit::Exit;
use crate::terminal::{self, Format};

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// A check that cannot read what it needs does not stop the others.
fn check(name: &'static str, finding: Result<Finding>) -> Check {
    let finding = finding.unwrap_or_else(|error| match ApiError::of(&error) {
        Some(status) if status.is_forbidden() => {
            let kind = status.details.as_ref().map_or("it", |it| &it.kind);
            Verdict::Skipped.because(format!("you may not read {kind} across the cluster"))
        }
        _ => Verdict::Failed.because(format!("{error:#}")),
    });
    Check { name, finding }
}

pub async fn run(cluster: &Cluster, format: Format) -> Result<Exit> {
    let has_failed = |all: &[Check]| all.iter().any(|it| it.finding.verdict == Verdict::Failed);
    let version = cluster.call(cluster.client.apiserver_version()).await?;
    let kubernetes = checks::kubernetes(&version, &cluster.server);
    let mut all = vec![check("Kubernetes", Ok(kubernetes))];
    all.push(check("resources", resources(cluster).await));
    // Without an installation, every other check would fail for the same reason.
    if !has_failed(&all) {
        all.extend(operator(cluster).await);
        let (gpus, workers) = (cluster.list_all().await, component(cluster, "worker").await);
        all.extend([
            check("device plugin", device_plugin(cluster).await),
            check("policies", policies(cluster).await),
            check("nodes", nodes(cluster).await),
            check("GPUs", gpus.map(|gpus| checks::gpus(&gpus))),
            check("workers", workers.map(|pods| checks::workers(&pods))),
            check("access", access(cluster).await),
        ]);
    }
    let done = format.show(&json!({"checks": all}), || text(&all))?;
    Ok(if has_failed(&all) { Exit::Failed } else { done })
}

fn text(checks: &[Check]) -> String {
    let mut rows = Vec::new();
    for Check { name, finding } in checks {
        let verdict = format!("{:?}", finding.verdict).to_lowercase();
        rows.push([verdict, (*name).to_owned(), finding.message.clone()]);
        rows.extend((finding.fix.clone()).map(|fix| [String::new(), String::new(), fix]));
    }
    terminal::lines(terminal::table(&rows))
}

/// Finds a component's objects by the chart's labels, so that their namespace need not be known.
async fn component<K: Kind>(cluster: &Cluster, name: &str) -> Result<Vec<K>> {
    let labels = format!("app.kubernetes.io/name=warmset,app.kubernetes.io/component={name}");
    let labels = ListParams::default().labels(&labels);
    cluster.list(cluster.cluster_wide(), &labels).await
}

async fn resources(cluster: &Cluster) -> Result<Finding> {
    let served = (cluster.client).list_api_group_resources("warmset.dev/v1alpha1");
    let served = match cluster.call(served).await {
        Err(error) if ApiError::of(&error).is_some_and(|it| it.code == 404) => Vec::new(),
        served => served?.resources.into_iter().map(|it| it.name).collect(),
    };
    Ok(checks::resources(&served))
}

async fn operator(cluster: &Cluster) -> Vec<Check> {
    let deployments = match component(cluster, "operator").await {
        Ok(deployments) => deployments,
        Err(error) => return vec![check("operator", Err(error))],
    };
    let pods = component(cluster, "operator").await.unwrap_or_default();
    let mut all = vec![check("operator", Ok(checks::operator(&deployments, &pods)))];
    if let [operator] = &deployments[..] {
        let namespace = operator.namespace().unwrap_or_default();
        let leases = Api::namespaced(cluster.client.clone(), &namespace);
        let lease = cluster.call(leases.get_opt(&operator.name_any())).await;
        let leader = lease.map(|it| checks::leader(it.as_ref(), Timestamp::now()));
        let version = checks::version(operator, env!("CARGO_PKG_VERSION"));
        let events = Api::namespaced(cluster.client.clone(), &namespace);
        let invalid = ListParams::default().fields("reason=InvalidSetting");
        let events = cluster.list(events, &invalid).await;
        all.extend([check("leader", leader), check("version", Ok(version))]);
        all.push(check("settings", events.map(|it| checks::settings(&it))));
    }
    all
}

async fn device_plugin(cluster: &Cluster) -> Result<Finding> {
    let daemon_sets = component(cluster, "device-plugin").await?;
    let pods = (component(cluster, "device-plugin").await).unwrap_or_default();
    let classes = cluster.list_all::<RuntimeClass>().await?;
    let classes: Vec<_> = classes.iter().map(ResourceExt::name_any).collect();
    Ok(checks::device_plugin(daemon_sets.first(), &pods, &classes))
}

async fn policies(cluster: &Cluster) -> Result<Finding> {
    let policies: Vec<ValidatingAdmissionPolicy> = cluster.list_all().await?;
    let bindings: Vec<ValidatingAdmissionPolicyBinding> = cluster.list_all().await?;
    let in_force: Vec<_> = (bindings.into_iter().filter_map(|it| it.spec))
        .filter(|it| (it.validation_actions.iter().flatten()).any(|action| action == "Deny"))
        .filter_map(|it| it.policy_name)
        .filter(|name| policies.iter().any(|it| it.name_any() == *name))
        .collect();
    Ok(checks::policies(&in_force))
}

async fn nodes(cluster: &Cluster) -> Result<Finding> {
    let nodes = cluster.list_all().await?;
    let plugins = component(cluster, "device-plugin").await?;
    Ok(checks::nodes(&nodes, &plugins, &cluster.list_all().await?))
}

async fn access(cluster: &Cluster) -> Result<Finding> {
    let run = json!({"verb": "create", "group": "warmset.dev", "resource": "inferencejobs"});
    let stream = json!({"verb": "get", "resource": "pods", "subresource": "portforward"});
    let (may_run, may_stream) = (may(cluster, run).await?, may(cluster, stream).await?);
    Ok(checks::access(&cluster.namespace, may_run, may_stream))
}

async fn may(cluster: &Cluster, mut action: Value) -> Result<bool> {
    action["namespace"] = json!(cluster.namespace);
    let review = serde_json::from_value(json!({"spec": {"resourceAttributes": action}}))?;
    let reviews = cluster.cluster_wide::<SelfSubjectAccessReview>();
    let answer = (cluster.call(reviews.create(&PostParams::default(), &review))).await?;
    Ok(answer.status.is_some_and(|it| it.allowed))
}
