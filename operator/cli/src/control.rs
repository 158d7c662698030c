//! The commands that set one field: cancel, suspend and resume for jobs; cordon, uncordon and clear for GPUs.

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};
use warmset_crds::{Gpu, InferenceJob, on_node};

use crate::cluster::{Cluster, Kind};
use crate::exit::Exit;
use crate::names;
use crate::terminal::{self, Format, prefixed};

/// Faults are timed by their node's clock, which may be ahead of this machine's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(1);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Jobs {
    #[arg(group = "which", value_name = "JOB", value_parser = names::job)]
    names: Vec<String>,
    /// The unfinished jobs with these labels, as in team=search
    #[arg(short = 'l', long, group = "which", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Every unfinished job
    #[arg(long, group = "which")]
    all: bool,
    /// With --selector or --all: in every namespace
    #[arg(short = 'A', long, conflicts_with = "names")]
    all_namespaces: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Gpus {
    #[arg(value_name = "GPU", value_parser = names::gpu)]
    names: Vec<String>,
    /// Every GPU of this node
    #[arg(long, value_parser = names::object)]
    node: Option<String>,
}

/// What a command does to one object. The text is printed after the object's name.
#[derive(Debug, PartialEq)]
pub enum Change {
    Set(Value, &'static str),
    Unchanged(&'static str),
    Refused(&'static str),
}

pub fn cancel(job: &InferenceJob) -> Change {
    if job.spec.cancel == Some(true) {
        Change::Unchanged("already cancelled")
    } else if job.phase().is_finished() {
        Change::Unchanged("has already finished")
    } else {
        Change::Set(json!({"cancel": true}), "cancelled")
    }
}

pub fn suspend(job: &InferenceJob) -> Change {
    refuse_if_ended(job).unwrap_or_else(|| match job.spec.suspend {
        Some(true) => Change::Unchanged("already suspended"),
        _ => Change::Set(json!({"suspend": true}), "suspended"),
    })
}

pub fn resume(job: &InferenceJob) -> Change {
    refuse_if_ended(job).unwrap_or_else(|| match job.spec.suspend {
        Some(true) => Change::Set(json!({"suspend": false}), "resumed"),
        _ => Change::Unchanged("is not suspended"),
    })
}

fn refuse_if_ended(job: &InferenceJob) -> Option<Change> {
    if job.spec.cancel == Some(true) {
        Some(Change::Refused("was cancelled, which cannot be undone"))
    } else {
        (job.phase().is_finished()).then_some(Change::Refused("has already finished"))
    }
}

pub fn cordon(gpu: &Gpu) -> Change {
    if gpu.spec.unschedulable {
        Change::Unchanged("already cordoned")
    } else {
        Change::Set(json!({"unschedulable": true}), "cordoned")
    }
}

pub fn uncordon(gpu: &Gpu) -> Change {
    if gpu.spec.unschedulable {
        Change::Set(json!({"unschedulable": null}), "uncordoned")
    } else {
        Change::Unchanged("already uncordoned")
    }
}

pub fn clear(gpu: &Gpu, now: Timestamp) -> Change {
    if gpu.status.as_ref().and_then(|it| it.reason.as_deref()) == Some("DeviceMissing") {
        return Change::Refused(
            "is missing, so it cannot be cleared: fix the driver, or delete the Gpu if the card was removed",
        );
    }
    let mut limit = now + CLOCK_SKEW;
    // The device plugin acts once on each value.
    let last = gpu.spec.clear_faults_before.as_ref();
    if last.is_some_and(|last| last.0.as_second() == limit.as_second()) {
        limit += SignedDuration::from_secs(1);
    }
    Change::Set(
        json!({"clearFaultsBefore": format!("{limit:.0}")}),
        "cleared",
    )
}

impl Jobs {
    pub async fn run(
        &self,
        cluster: &Cluster,
        format: Format,
        verb: fn(&InferenceJob) -> Change,
    ) -> Result<Exit> {
        let mut jobs = Vec::new();
        for name in &self.names {
            jobs.push(cluster.job(name).await?);
        }
        if self.names.is_empty() {
            let api = cluster.scoped(self.all_namespaces);
            let labels = ListParams::default().labels(self.selector.as_deref().unwrap_or_default());
            jobs = cluster.list(api, &labels).await?;
            jobs.retain(|job| refuse_if_ended(job).is_none());
            if jobs.is_empty() {
                terminal::note("no unfinished job was found");
            }
        }
        let api = |job: &InferenceJob| {
            Api::namespaced(cluster.client.clone(), &job.namespace().unwrap_or_default())
        };
        apply(cluster, format, jobs, api, verb).await
    }
}

impl Gpus {
    pub async fn run(
        &self,
        cluster: &Cluster,
        format: Format,
        verb: fn(&Gpu) -> Change,
    ) -> Result<Exit> {
        let (api, mut gpus) = (cluster.cluster_wide::<Gpu>(), Vec::new());
        for name in &self.names {
            let gpu = cluster.call(api.get(name)).await;
            gpus.push(gpu.with_context(|| format!("cannot read the GPU {name}, as NODE.SLOT"))?);
        }
        if let Some(node) = &self.node {
            let of_node = ListParams::default().fields(&on_node(node));
            gpus = cluster.list(api.clone(), &of_node).await?;
            ensure!(
                !gpus.is_empty(),
                "no GPU is on a node named {node}: see `kubectl get gpus`"
            );
        }
        apply(cluster, format, gpus, |_| api.clone(), verb).await
    }
}

/// An error on one object does not stop the others from being changed.
async fn apply<K: Kind + Serialize>(
    cluster: &Cluster,
    format: Format,
    objects: Vec<K>,
    api: impl Fn(&K) -> Api<K>,
    verb: fn(&K) -> Change,
) -> Result<Exit> {
    let (mut items, mut text, mut exit) = (Vec::new(), String::new(), Exit::Done);
    for object in objects {
        let name = object.name_any();
        let elsewhere = object.namespace().filter(|it| *it != cluster.namespace);
        let elsewhere = prefixed(" in ", elsewhere);
        let title = format!("{}/{name}{elsewhere}", K::kind(&()).to_lowercase());
        let outcome = match verb(&object) {
            Change::Set(spec, done) => {
                // The UID protects a newer object with the same name.
                let patch = Patch::Merge(json!({"metadata": {"uid": object.uid()}, "spec": spec}));
                let (api, parameters) = (api(&object), PatchParams::default());
                let patched = cluster.call(api.patch(&name, &parameters, &patch)).await;
                (patched.map(|object| (object, done)))
                    .map_err(|error| format!("was not {done}: {error:#}"))
            }
            Change::Unchanged(why) => Ok((object, why)),
            Change::Refused(why) => Err(why.to_owned()),
        };
        match outcome {
            Ok((object, words)) => {
                text.extend([&title, " ", words, "\n"]);
                items.push(object);
            }
            Err(why) => {
                terminal::note(&format!("error: {title} {why}"));
                exit = Exit::Error;
            }
        }
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    format.show(&list, || text)?;
    Ok(exit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{NOW, gpu, job};

    #[test]
    fn a_job_that_has_ended_is_left_alone() {
        let finished = job(&json!({}), &json!({"phase": "Succeeded"}));
        let stopping = job(&json!({"cancel": true}), &json!({"phase": "Running"}));
        for job in [finished, stopping] {
            assert!(matches!(cancel(&job), Change::Unchanged(_)));
            assert!(matches!(suspend(&job), Change::Refused(_)));
            assert!(matches!(resume(&job), Change::Refused(_)));
        }
    }

    #[test]
    fn a_suspended_job_can_be_resumed_or_cancelled() {
        let held = job(&json!({"suspend": true}), &json!({"phase": "Suspended"}));
        assert_eq!(suspend(&held), Change::Unchanged("already suspended"));
        assert_eq!(
            resume(&held),
            Change::Set(json!({"suspend": false}), "resumed")
        );
        assert_eq!(
            cancel(&held),
            Change::Set(json!({"cancel": true}), "cancelled")
        );
    }

    #[test]
    fn clearing_twice_in_a_second_writes_two_values() {
        let at = |time| json!({"clearFaultsBefore": time});
        let first = clear(&gpu("a.0", &json!({}), &json!({})), NOW);
        assert_eq!(first, Change::Set(at("2026-01-01T12:01:00Z"), "cleared"));
        let second = clear(&gpu("a.0", &at("2026-01-01T12:01:00Z"), &json!({})), NOW);
        assert_eq!(second, Change::Set(at("2026-01-01T12:01:01Z"), "cleared"));
    }
}
