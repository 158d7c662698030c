//! `kubectl warmset doctor`: reads an installation, and changes nothing.

mod checks;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::api::{ListParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use warmset_crds::Gpu;

use self::checks::{Finding, Verdict};
use crate::Exit;
use crate::cluster::{Cluster, Refusal};
use crate::terminal::{self, Format};

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// A check that cannot read what it needs does not hold back the others.
fn check(name: &'static str, finding: Result<Finding>) -> Check {
    let finding = finding.unwrap_or_else(|error| match Refusal::of(&error) {
        Some(status) if status.is_forbidden() => {
            let kind = status.details.as_ref().map_or("it", |it| &it.kind);
            Verdict::Skipped.since(format!("you may not read {kind} across the cluster"))
        }
        _ => Verdict::Failed.since(format!("{error:#}")),
    });
    Check { name, finding }
}

pub async fn run(cluster: &Cluster, format: Format) -> Result<Exit> {
    let version = cluster.ask(cluster.client.apiserver_version()).await?;
    let mut all = vec![check(
        "Kubernetes",
        Ok(checks::kubernetes(&version, &cluster.server)),
    )];
    let doctor = Doctor(cluster);
    all.push(check("resources", doctor.resources().await));
    // With no installation, every other check would say the same.
    if all.iter().all(|it| it.finding.verdict != Verdict::Failed) {
        all.extend(doctor.operator().await);
        all.extend([
            check("device plugin", doctor.device_plugin().await),
            check("policies", doctor.policies().await),
            check("nodes", doctor.nodes().await),
            check("GPUs", doctor.all().await.map(|gpus| checks::gpus(&gpus))),
            check(
                "workers",
                doctor
                    .ours("worker")
                    .await
                    .map(|pods| checks::workers(&pods)),
            ),
            check("access", doctor.access().await),
        ]);
    }
    format.show(&json!({"checks": all}), || text(&all))?;
    let has_failed = all.iter().any(|it| it.finding.verdict == Verdict::Failed);
    Ok(if has_failed { Exit::Failed } else { Exit::Done })
}

fn text(checks: &[Check]) -> String {
    let mut rows = Vec::new();
    for Check { name, finding } in checks {
        let verdict = format!("{:?}", finding.verdict).to_lowercase();
        rows.push([verdict, (*name).to_owned(), finding.message.clone()]);
        rows.extend((finding.fix.clone()).map(|fix| [String::new(), String::new(), fix]));
    }
    terminal::table(&rows).join("\n") + "\n"
}

trait Listable: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Listable for K {}

struct Doctor<'a>(&'a Cluster);

impl Doctor<'_> {
    async fn list<K: Listable>(&self, api: Api<K>, which: ListParams) -> Result<Vec<K>> {
        Ok(self.0.ask(api.list(&which)).await?.items)
    }

    async fn all<K: Listable>(&self) -> Result<Vec<K>> {
        self.list(self.0.everywhere(), ListParams::default()).await
    }

    /// By the chart's labels, so that the installation's namespace need not be known.
    async fn ours<K: Listable>(&self, component: &str) -> Result<Vec<K>> {
        let labels =
            format!("app.kubernetes.io/name=warmset,app.kubernetes.io/component={component}");
        self.list(self.0.everywhere(), ListParams::default().labels(&labels))
            .await
    }

    async fn resources(&self) -> Result<Finding> {
        let served = self
            .0
            .client
            .list_api_group_resources("warmset.dev/v1alpha1");
        let served = match self.0.ask(served).await {
            Err(error) if Refusal::of(&error).is_some_and(|it| it.code == 404) => Vec::new(),
            served => served?.resources.into_iter().map(|it| it.name).collect(),
        };
        Ok(checks::resources(&served))
    }

    async fn operator(&self) -> Vec<Check> {
        let deployments: Vec<Deployment> = match self.ours("operator").await {
            Ok(deployments) => deployments,
            Err(error) => return vec![check("operator", Err(error))],
        };
        let pods = self.ours("operator").await.unwrap_or_default();
        let mut all = vec![check("operator", Ok(checks::operator(&deployments, &pods)))];
        if let [operator] = &deployments[..] {
            let (client, namespace) = (&self.0.client, operator.namespace().unwrap_or_default());
            let leases = Api::<Lease>::namespaced(client.clone(), &namespace);
            let lease = self.0.ask(leases.get_opt(&operator.name_any())).await;
            let refusals = ListParams::default().fields("reason=InvalidSetting");
            let events = self
                .list(Api::namespaced(client.clone(), &namespace), refusals)
                .await;
            all.extend([
                check(
                    "leader",
                    lease.map(|it| checks::leader(it.as_ref(), Timestamp::now())),
                ),
                check(
                    "version",
                    Ok(checks::version(operator, env!("CARGO_PKG_VERSION"))),
                ),
                check("settings", events.map(|events| checks::settings(&events))),
            ]);
        }
        all
    }

    async fn device_plugin(&self) -> Result<Finding> {
        let daemon_sets: Vec<DaemonSet> = self.ours("device-plugin").await?;
        let pods = self.ours("device-plugin").await.unwrap_or_default();
        let classes = self.all::<RuntimeClass>().await?;
        let classes: Vec<_> = classes.iter().map(ResourceExt::name_any).collect();
        Ok(checks::device_plugin(daemon_sets.first(), &pods, &classes))
    }

    async fn policies(&self) -> Result<Finding> {
        let policies = self.all::<ValidatingAdmissionPolicy>().await?;
        let bindings = self.all::<ValidatingAdmissionPolicyBinding>().await?;
        let denying = bindings
            .into_iter()
            .filter_map(|it| it.spec)
            .filter(|spec| {
                (spec.validation_actions.iter().flatten()).any(|action| action == "Deny")
            });
        let bound: Vec<_> = denying.filter_map(|spec| spec.policy_name).collect();
        let names = policies.iter().map(ResourceExt::name_any);
        Ok(checks::policies(
            &names.filter(|it| bound.contains(it)).collect::<Vec<_>>(),
        ))
    }

    async fn nodes(&self) -> Result<Finding> {
        let (nodes, plugins) = (self.all().await?, self.ours("device-plugin").await?);
        Ok(checks::nodes(&nodes, &plugins, &self.all::<Gpu>().await?))
    }

    async fn access(&self) -> Result<Finding> {
        let may_run = self
            .may(json!({"verb": "create", "group": "warmset.dev", "resource": "inferencejobs"}));
        let may_stream =
            self.may(json!({"verb": "get", "resource": "pods", "subresource": "portforward"}));
        Ok(checks::access(
            &self.0.namespace,
            may_run.await?,
            may_stream.await?,
        ))
    }

    async fn may(&self, mut act: Value) -> Result<bool> {
        act["namespace"] = json!(self.0.namespace);
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": act}}))?;
        let reviews = self.0.everywhere::<SelfSubjectAccessReview>();
        let answer = self
            .0
            .ask(reviews.create(&PostParams::default(), &review))
            .await?;
        Ok(answer.status.is_some_and(|it| it.allowed))
    }
}
