//! A job that is held still in the middle of its work, however fast the machine is.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::common::pinned;
use crate::harness::{Fault, Job, Node, Tenant, eventually, text};

const PROMPTS: usize = 100;

/// A warm worker on the scenario's last GPU, and the jobs for it.
pub struct WarmWorker<'a> {
    tenant: &'a Tenant,
    model: String,
    warm_up: Job,
    pub node: Node,
    pub container: String,
}

impl<'a> WarmWorker<'a> {
    pub fn start(tenant: &'a Tenant) -> Self {
        let (model, _) = tenant.publish("tiny");
        tenant.submit(&pinned("warm-up", &model, tenant.last_gpu()));
        let warm_up = tenant.succeeded("warm-up");
        let (node, container) = tenant.container(&warm_up);
        Self {
            tenant,
            model,
            warm_up,
            node,
            container,
        }
    }

    pub fn pod(&self) -> &str {
        self.warm_up.worker()
    }

    pub fn short_job(&self, name: &str) -> Value {
        pinned(name, &self.model, self.tenant.last_gpu())
    }

    /// Many nudges' worth of work.
    pub fn long_job(&self, name: &str) -> Value {
        let mut job = self.short_job(name);
        job["spec"]["input"]["prompts"] = (0..PROMPTS).map(|n| format!("Story {n}")).collect();
        job["spec"]["parameters"]["maxTokens"] = json!(400);
        job
    }

    pub fn hold(&self, name: &str) -> Held<'_> {
        self.hold_as(&self.long_job(name))
    }

    /// Runs a job a moment at a time, until its status says that it is being answered.
    pub fn hold_as(&self, manifest: &Value) -> Held<'_> {
        let name = text(&manifest["metadata"]["name"]).to_owned();
        let frozen = self.node.freeze(&self.container);
        self.tenant.submit(manifest);
        let reason =
            || Job::get(&self.tenant.kubectl, &name).condition("Complete")["reason"].clone();
        eventually("the job is assigned", reason, |reason| reason == "Assigned");
        // Progress is written once a second has passed, so few nudges come before it.
        let nudged = || {
            self.node.nudge(&self.container);
            reason()
        };
        eventually("the job is begun", nudged, |reason| reason == "Generating");
        Held {
            warm: self,
            name,
            frozen: Some(frozen),
        }
    }
}

pub struct Held<'a> {
    warm: &'a WarmWorker<'a>,
    name: String,
    frozen: Option<Fault>,
}

impl Held<'_> {
    pub fn release(&mut self) {
        self.frozen = None;
    }

    /// Lets the job's next attempt use any of the scenario's GPUs.
    pub fn unpin(&self) {
        let placement = json!({"placement": {"gpus": self.warm.tenant.gpus}});
        self.warm.tenant.patch(&self.name, &placement);
    }

    /// Releases the job, which must succeed in its first attempt.
    #[track_caller]
    pub fn succeeds_undisturbed(mut self) -> Job {
        self.release();
        let job = self.succeeds();
        assert_eq!(job.worker(), self.warm.pod());
        job
    }

    /// The job's first attempt must end for `reason`, and another worker must finish it.
    #[track_caller]
    pub fn succeeds_after(self, reason: &str) -> Job {
        let job = self.succeeds();
        assert_eq!(
            job.first_end(),
            Some(reason),
            "{:#}",
            job.status["attempts"]
        );
        assert_ne!(job.begun().pop().unwrap()["worker"], self.warm.pod());
        job
    }

    /// The job must have each answer once, and leave only its last worker and that worker's lease.
    #[track_caller]
    fn succeeds(&self) -> Job {
        let kubectl = &self.warm.tenant.kubectl;
        let job = self.warm.tenant.succeeded(&self.name);
        let results = job.status["results"].as_array().unwrap();
        let answered = results.iter().filter(|result| result["text"].is_string());
        let indices: Vec<_> = answered.map(|result| result["index"].clone()).collect();
        assert_eq!(indices, (0..PROMPTS).collect::<Vec<_>>());
        assert_eq!(job.status["requests"]["completed"], PROMPTS);

        let last = job.status["attempts"].as_array().unwrap().last().unwrap();
        let worker = text(&last["worker"]);
        let left = || -> BTreeSet<_> {
            let objects = kubectl.list(&["gpus,pods,inferencetasks"]);
            let names = objects.iter().filter_map(|object| {
                let holder = &object["spec"]["holder"];
                match text(&object["kind"]) {
                    "Gpu" if holder["namespace"] != kubectl.namespace => None,
                    "Gpu" => Some(format!("lease {}", text(&holder["pod"]))),
                    kind => Some(format!("{kind} {}", text(&object["metadata"]["name"]))),
                }
            });
            names.collect()
        };
        let wanted = BTreeSet::from([format!("lease {worker}"), format!("Pod {worker}")]);
        eventually("nothing else is left", left, |left| *left == wanted);
        job
    }
}
