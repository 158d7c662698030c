//! Everything that the checks read. A request that fails does not stop the others.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::join;
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ConfigMap, Event, LimitRange, Node, Pod, PodSpec, ResourceQuota, Toleration,
};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::json;
use warmset_crds::{DRA_DRIVER, Gpu, InferenceRuntime};

use super::dry_run::{self, DryRun};
use super::finding::{Read, Unread};
use super::node;
use super::release::{self, Release};
use crate::cluster::{ApiError, Cluster, Kind};

pub const DRA_GROUP: &str = "resource.k8s.io";
const OUR_LABEL: &str = "app.kubernetes.io/name=warmset";
const COMPONENT_LABEL: &str = "app.kubernetes.io/component";

pub struct Snapshot {
    pub now: Timestamp,
    pub server: String,
    pub version: Info,
    /// The resources that the cluster serves of `warmset.dev`.
    pub served: Read<Vec<String>>,
    pub nodes: Read<Vec<Node>>,
    /// Only warnings.
    pub node_events: Read<Vec<Event>>,
    pub runtime_classes: Read<Vec<RuntimeClass>>,
    /// Cluster Autoscaler's status.
    pub autoscalers: Read<Vec<ConfigMap>>,
    pub nvidia: Nvidia,
    pub operators: Read<Vec<Deployment>>,
    pub plugins: Read<Vec<DaemonSet>>,
    /// The pods of all of Warmset's components.
    pods: Read<Vec<Pod>>,
    pub policies: Read<Vec<ValidatingAdmissionPolicy>>,
    pub bindings: Read<Vec<ValidatingAdmissionPolicyBinding>>,
    pub gpus: Read<Vec<Gpu>>,
    pub runtimes: Read<Vec<InferenceRuntime>>,
    pub system: Read<System>,
    pub namespace: Namespace,
    pub dry_runs: Read<Vec<DryRun>>,
}

/// The objects of NVIDIA's software. A list is empty if the cluster does not have its kind.
pub struct Nvidia {
    /// The GPU Operator's settings.
    pub cluster_policies: Read<Vec<DynamicObject>>,
    /// The newest version of the DRA API that the cluster serves.
    pub dra_version: Option<String>,
    slices: Read<Vec<DynamicObject>>,
    pub device_classes: Read<Vec<DynamicObject>>,
}

/// The objects in the operator's namespace.
pub struct System {
    pub leases: Read<Vec<Lease>>,
    settings: Read<Vec<ConfigMap>>,
    /// Only warnings.
    pub events: Read<Vec<Event>>,
    pub quotas: Read<Vec<ResourceQuota>>,
}

/// The namespace in which the user means to run jobs.
pub struct Namespace {
    pub name: String,
    pub quotas: Read<Vec<ResourceQuota>>,
    pub limit_ranges: Read<Vec<LimitRange>>,
    pub may_run: Read<bool>,
    pub may_stream: Read<bool>,
}

/// An entry of the chart's `autoscaling.pools`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    node_selector: BTreeMap<String, String>,
    #[serde(default)]
    pub tolerations: Vec<Toleration>,
}

impl Pool {
    pub fn has(&self, node: &Node) -> bool {
        (self.node_selector.iter()).all(|(key, value)| node.labels().get(key) == Some(value))
    }
}

fn all() -> ListParams {
    ListParams::default()
}

fn named(name: &str) -> ListParams {
    all().fields(&format!("metadata.name={name}"))
}

async fn everywhere<K: Kind>(cluster: &Cluster, which: ListParams) -> Read<Vec<K>> {
    let list = cluster.list(cluster.cluster_wide(), &which).await;
    list.map_err(|error| Unread::of(&format!("{} across the cluster", K::plural(&())), &error))
}

async fn within<K>(cluster: &Cluster, namespace: &str, which: ListParams) -> Read<Vec<K>>
where
    K: Kind<Scope = k8s_openapi::NamespaceResourceScope>,
{
    let api = Api::namespaced(cluster.client.clone(), namespace);
    let list = cluster.list(api, &which).await;
    list.map_err(|error| Unread::of(&format!("{} in {namespace}", K::plural(&())), &error))
}

impl Snapshot {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let version = cluster.call(cluster.client.apiserver_version()).await?;
        let groups = cluster.call(cluster.client.list_api_groups()).await?.groups;
        let ours = || all().labels(OUR_LABEL);
        // The role warmset-view-gpus allows this list only if it names the Deployment.
        let operators = everywhere(cluster, named("warmset-operator").labels(OUR_LABEL));
        let warnings = all().fields("type=Warning,involvedObject.kind=Node");
        let (served, nodes, node_events, runtime_classes, autoscalers, nvidia, namespace) = join!(
            served(cluster),
            everywhere(cluster, all()),
            within(cluster, "default", warnings),
            everywhere(cluster, all()),
            everywhere(cluster, named("cluster-autoscaler-status")),
            Nvidia::read(cluster, &groups),
            Namespace::read(cluster),
        );
        let (operators, plugins, pods, policies, bindings, gpus, runtimes) = join!(
            operators,
            everywhere(cluster, ours()),
            everywhere(cluster, ours()),
            everywhere(cluster, all()),
            everywhere(cluster, all()),
            everywhere(cluster, all()),
            everywhere(cluster, all()),
        );
        let operator = the_one(&operators);
        let (system, dry_runs) = join!(
            async { Ok(System::read(cluster, operator.clone()?).await) },
            async {
                let (quotas, limit_ranges) = (&namespace.quotas, &namespace.limit_ranges);
                let inputs = dry_run::Inputs {
                    operator: operator.clone()?,
                    gpus: gpus.as_ref()?,
                    quotas: quotas.as_ref()?,
                    limit_ranges: limit_ranges.as_ref()?,
                };
                dry_run::send(cluster, inputs).await
            },
        );
        Ok(Self {
            now: Timestamp::now(),
            server: cluster.server.clone(),
            version,
            served,
            nodes,
            node_events,
            runtime_classes,
            autoscalers,
            nvidia,
            operators,
            plugins,
            pods,
            policies,
            bindings,
            gpus,
            runtimes,
            system,
            namespace,
            dry_runs,
        })
    }

    /// The CRDs do not show this, because they outlast an installation.
    pub fn is_installed(&self) -> bool {
        fn is_absent<K>(objects: &Read<Vec<K>>) -> bool {
            objects.as_ref().is_ok_and(Vec::is_empty)
        }
        !(is_absent(&self.served) || is_absent(&self.operators) && is_absent(&self.plugins))
    }

    pub fn operator(&self) -> Read<&Deployment> {
        the_one(&self.operators)
    }

    pub fn plugin(&self) -> Read<&DaemonSet> {
        the_one(&self.plugins)
    }

    pub fn plugin_pod(&self) -> Read<&PodSpec> {
        let pod = release::plugin_pod(self.plugin()?);
        pod.ok_or_else(|| Unread::because("the device plugin's DaemonSet has no pod"))
    }

    pub fn plugin_flag(&self, name: &str) -> Read<Option<&str>> {
        Ok(release::flag(self.plugin_pod()?, name))
    }

    /// With no installation to be seen, this has the names that the installation guide uses.
    pub fn release(&self) -> Release {
        let plugin = || self.plugin().map(|it| &it.metadata);
        let object = self.operator().map(|it| &it.metadata).or_else(|_| plugin());
        object.map(Release::of).unwrap_or_default()
    }

    /// A pod in another namespace can have the same labels, so only workers are looked for there.
    pub fn pods(&self, component: &str) -> Read<Vec<&Pod>> {
        let home = Some(self.release().namespace);
        let pods = self.pods.as_ref()?.iter();
        let pods = pods.filter(|pod| {
            pod.labels()
                .get(COMPONENT_LABEL)
                .is_some_and(|it| it == component)
        });
        Ok((pods.filter(|pod| component == "worker" || pod.metadata.namespace == home)).collect())
    }

    /// The device plugin's pods, by node. One that is still unscheduled is left out.
    pub fn plugin_pods(&self) -> Read<BTreeMap<&str, &Pod>> {
        let pods = self.pods("device-plugin")?.into_iter();
        Ok(pods.filter_map(|pod| Some((node_of(pod)?, pod))).collect())
    }

    /// The nodes that have a `Gpu` object.
    pub fn nodes_with_gpus(&self) -> Read<BTreeSet<&str>> {
        Ok(self
            .gpus
            .as_ref()?
            .iter()
            .map(|it| &*it.spec.node)
            .collect())
    }

    /// The nodes that the device plugin's `DaemonSet` selects, whatever their taints.
    pub fn selected_nodes(&self) -> Read<Vec<&Node>> {
        let (nodes, pod) = (self.nodes.as_ref()?, self.plugin_pod()?);
        Ok(nodes
            .iter()
            .filter(|it| node::is_selected(it, pod))
            .collect())
    }

    /// The newest of the device plugin's warnings with this reason on each node. One from an earlier
    /// pod of the device plugin is left out, since its successor repeats it if it still holds.
    pub fn node_warnings(&self, reason: &str) -> Read<BTreeMap<&str, &str>> {
        let (plugins, events) = (self.plugin_pods()?, self.node_events.as_ref()?.iter());
        let mut events: Vec<_> = events
            .filter(|it| it.reason.as_deref() == Some(reason))
            .collect();
        events.sort_by_key(|it| it.creation_timestamp());
        let warnings = events.into_iter().filter_map(|event| {
            let node = event.involved_object.name.as_deref()?;
            let is_current = event.creation_timestamp() >= plugins.get(node)?.creation_timestamp();
            is_current.then_some((node, event.message.as_deref()?))
        });
        Ok(warnings.collect())
    }

    /// Pools that cannot be parsed are left to the check of the settings.
    pub fn pools(&self) -> Read<Vec<Pool>> {
        let json = self.setting("pools")?;
        Ok((json.and_then(|it| serde_json::from_str(it).ok())).unwrap_or_default())
    }

    /// A value in the operator's config map.
    pub fn setting(&self, key: &str) -> Read<Option<&str>> {
        let settings = self.system.as_ref()?.settings.as_ref()?.first();
        Ok(settings.and_then(|it| Some(it.data.as_ref()?.get(key)?.as_str())))
    }
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

fn the_one<K: Kind>(workloads: &Read<Vec<K>>) -> Read<&K> {
    match &workloads.as_ref()?[..] {
        [one] => Ok(one),
        others => {
            let (count, kind) = (others.len(), K::kind(&()));
            Err(Unread::because(&format!(
                "Warmset has {count} {kind}s, and should have one"
            )))
        }
    }
}

async fn served(cluster: &Cluster) -> Read<Vec<String>> {
    let served = (cluster.client).list_api_group_resources("warmset.dev/v1alpha1");
    match cluster.call(served).await {
        Ok(served) => Ok(served.resources.into_iter().map(|it| it.name).collect()),
        Err(error) if ApiError::of(&error).is_some_and(|it| it.code == 404) => Ok(Vec::new()),
        Err(error) => Err(Unread::of("the cluster's API", &error)),
    }
}

impl Nvidia {
    async fn read(cluster: &Cluster, groups: &[APIGroup]) -> Self {
        // The API server lists a group's versions from the most stable to the least.
        let newest = |name| {
            let group = groups.iter().find(|it| it.name == name)?;
            Some(group.versions.first()?.version.clone())
        };
        let list = async |group, kind, which| {
            let Some(version) = newest(group) else {
                return Ok(Vec::new());
            };
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, &version, kind));
            let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &resource);
            match cluster.call(api.list(&which)).await {
                Ok(list) => Ok(list.items),
                Err(error) if ApiError::of(&error).is_some_and(|it| it.code == 404) => {
                    Ok(Vec::new())
                }
                Err(error) => Err(Unread::of(&resource.plural, &error)),
            }
        };
        let of_nvidia = all().fields(&format!("spec.driver={DRA_DRIVER}"));
        let (cluster_policies, slices, device_classes) = join!(
            list("nvidia.com", "ClusterPolicy", all()),
            list(DRA_GROUP, "ResourceSlice", of_nvidia),
            list(DRA_GROUP, "DeviceClass", named(DRA_DRIVER)),
        );
        Self {
            cluster_policies,
            dra_version: newest(DRA_GROUP),
            slices,
            device_classes,
        }
    }

    /// The nodes whose GPUs the DRA driver publishes.
    pub fn dra_nodes(&self) -> Read<BTreeSet<&str>> {
        let slices = self.slices.as_ref()?.iter();
        Ok((slices.filter_map(|it| it.data["spec"]["nodeName"].as_str())).collect())
    }
}

impl System {
    async fn read(cluster: &Cluster, operator: &Deployment) -> Self {
        let (namespace, name) = (
            operator.namespace().unwrap_or_default(),
            operator.name_any(),
        );
        let (leases, settings, events, quotas) = join!(
            within(cluster, &namespace, named(&name)),
            within(cluster, &namespace, named(&name)),
            within(cluster, &namespace, all().fields("type=Warning")),
            within(cluster, &namespace, all()),
        );
        Self {
            leases,
            settings,
            events,
            quotas,
        }
    }
}

impl Namespace {
    async fn read(cluster: &Cluster) -> Self {
        let name = cluster.namespace.clone();
        let may = async |action| {
            let may = cluster.may(&name, action).await;
            may.map_err(|error| Unread::of("your own permissions", &error))
        };
        let (quotas, limit_ranges, may_run, may_stream) = join!(
            within(cluster, &name, all()),
            within(cluster, &name, all()),
            may(json!({"verb": "create", "group": "warmset.dev", "resource": "inferencejobs"})),
            may(json!({"verb": "get", "resource": "pods", "subresource": "portforward"})),
        );
        Self {
            name,
            quotas,
            limit_ranges,
            may_run,
            may_stream,
        }
    }
}
