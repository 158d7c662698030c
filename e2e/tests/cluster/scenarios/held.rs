//! A job that is held still in the middle of its work, however fast the machine is.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Fault, Job, Node, Tenant, eventually, manifest, text};

const PROMPTS: usize = 100;
/// Not on the control plane's node, which a scenario can neither stop nor drain.
const NODE_SUFFIX: &str = "-worker";

/// A warm worker, and the jobs for it.
pub struct Stage<'a> {
    tenant: &'a Tenant,
    model: String,
    warm_up: Job,
    pub node: Node,
    pub container: String,
}

impl<'a> Stage<'a> {
    pub fn set(tenant: &'a Tenant) -> Self {
        let (model, _) = tenant.publish("tiny");
        let node = (Node::all().into_iter()).find(|node| node.name.ends_with(NODE_SUFFIX));
        tenant.submit(&pinned("warm-up", &model, &node.unwrap()));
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

    pub fn worker(&self) -> &str {
        self.warm_up.worker()
    }

    pub fn short_job(&self, name: &str) -> Value {
        pinned(name, &self.model, &self.node)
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
            stage: self,
            name,
            frozen: Some(frozen),
        }
    }
}

pub struct Held<'a> {
    stage: &'a Stage<'a>,
    name: String,
    frozen: Option<Fault>,
}

impl Held<'_> {
    pub fn release(&mut self) {
        self.frozen = None;
    }

    /// Lets its next attempt use any GPU.
    pub fn unpin(&self) {
        let patch = r#"--patch={"spec": {"placement": {"gpus": null}}}"#;
        let kubectl = &self.stage.tenant.kubectl;
        kubectl.run(&["patch", "ij", &self.name, "--type=merge", patch]);
    }

    /// It is released, and succeeds in its first attempt.
    #[track_caller]
    pub fn succeeds_undisturbed(mut self) -> Job {
        self.release();
        let job = self.succeeds();
        assert_eq!(job.worker(), self.stage.worker());
        job
    }

    /// Its first attempt ends for `reason`, and another worker does the job.
    #[track_caller]
    pub fn succeeds_after(self, reason: &str) -> Job {
        let job = self.succeeds();
        assert_eq!(
            job.first_end(),
            Some(reason),
            "{:#}",
            job.status["attempts"]
        );
        assert_ne!(job.begun().pop().unwrap()["worker"], self.stage.worker());
        job
    }

    /// With each answer once, and with nothing left but its last worker and that one's lease.
    #[track_caller]
    fn succeeds(&self) -> Job {
        let kubectl = &self.stage.tenant.kubectl;
        let job = self.stage.tenant.succeeded(&self.name);
        let results = job.status["results"].as_array().unwrap();
        let answered = results.iter().filter(|result| result["text"].is_string());
        let indices: Vec<_> = answered.map(|result| result["index"].clone()).collect();
        assert_eq!(indices, (0..PROMPTS).collect::<Vec<_>>());
        assert_eq!(job.status["requests"]["completed"], PROMPTS);

        let last = job.status["attempts"].as_array().unwrap().last().unwrap();
        let worker = text(&last["worker"]);
        let left = || -> BTreeSet<_> {
            let objects = kubectl.list(&["gpus,pods,inferencetasks"]);
            let names = objects
                .iter()
                .filter_map(|object| match text(&object["kind"]) {
                    "Gpu" => Some(format!(
                        "lease {}",
                        object["spec"]["holder"]["pod"].as_str()?
                    )),
                    kind => Some(format!("{kind} {}", text(&object["metadata"]["name"]))),
                });
            names.collect()
        };
        let wanted = BTreeSet::from([format!("lease {worker}"), format!("Pod {worker}")]);
        eventually("nothing else is left", left, |left| *left == wanted);
        job
    }
}

fn pinned(name: &str, model: &str, node: &Node) -> Value {
    let mut job = manifest(name, model, &["Hello"]);
    job["spec"]["placement"] = json!({"gpus": [format!("{}.0", node.name)]});
    job
}
