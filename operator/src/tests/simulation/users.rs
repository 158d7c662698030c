//! What users and admins do.

use serde_json::{from_value, json};
use warmset_core::{Policy, Priority};

use super::host::SPOT_TAINT;
use super::process::{HUGE, LARGE, MISSING, OTHER, SMALL, WIDE};
use super::run::Run;
use super::storage::{FROZEN, input_uri};
use crate::meta::id;
use crate::tests::cluster::Cluster;

pub const MALFORMED: &str = "1 +";

/// A claim that every node reaches.
pub fn create_claim(cluster: &mut Cluster) {
    let volume = json!({"metadata": {"name": "volume"}, "spec": {}});
    (cluster.volumes).create(from_value(volume).unwrap(), cluster.now);
    let claim = json!({
        "metadata": {"namespace": "x", "name": "data"},
        "spec": {"accessModes": ["ReadWriteMany"], "volumeName": "volume"},
    });
    (cluster.pvcs).create(from_value(claim).unwrap(), cluster.now);
}

/// The default runtime, which can split a model across GPUs.
pub fn create_runtime(cluster: &mut Cluster) {
    let spec = json!({
        "image": "server:1",
        "command": ["serve", "$(modelPath)", "$(port)", "$(gpus)"],
        "workloads": ["LlmInference"],
    });
    let runtime = json!({"metadata": {"name": "server"}, "spec": spec});
    (cluster.runtimes).create(from_value(runtime).unwrap(), cluster.now);
    cluster.set("defaultRuntime", "server");
    cluster.restart_operator();
}

impl Run {
    pub fn submit(&mut self) {
        let fate = &mut self.fate;
        let name = format!("job-{}", fate.below(40));
        let job = (fate.pick(&["x", "x", "y"]), name.as_str());
        if self.cluster.jobs.get(job).is_some() {
            return;
        }
        let uri = fate.pick(&[
            SMALL, SMALL, SMALL, SMALL, SMALL, OTHER, OTHER, LARGE, HUGE, MISSING,
        ]);
        let policy = fate.one_in(2).then(|| fate.pick(&Policy::ALL));
        let expression = (policy == Some(Policy::Custom)).then(|| fate.pick(&["1.0", MALFORMED]));
        let pins: &[&str] = fate.pick(&[
            &[][..],
            &[],
            &[],
            &["b.0"],
            &["a.0", "b.0", "c.0"],
            &["a.1", "b.0"],
        ]);
        let toleration = json!({"key": SPOT_TAINT, "operator": "Exists"});
        let prompts = (0..=fate.below(2)).map(|n| format!("{} {n}", self.cluster.jobs.version()));
        let mut spec = json!({
            "model": {"uri": uri, "gpuMemory": (uri == OTHER && fate.one_in(3)).then_some("20Gi")},
            "input": {"prompts": prompts.collect::<Vec<_>>()},
            "placement": {
                "policy": policy,
                "expression": expression,
                "gpus": pins,
                "tolerations": Vec::from_iter(fate.one_in(3).then_some(toleration)),
            },
            "secretName": name.ends_with('7').then_some("keys"),
            "serviceAccountName": name.ends_with('8').then_some("cloud"),
            "priority": fate.pick(&Priority::ALL),
            "retryLimit": fate.pick(&[None, None, Some(0), Some(1), Some(20)]),
            "ttlSecondsAfterFinished": fate.one_in(5).then_some(2),
            "activeDeadlineSeconds": fate.one_in(12).then(|| fate.pick(&[5, 100])),
            "suspend": fate.one_in(20),
        });
        let has_fallbacks = fate.one_in(if uri == SMALL { 4 } else { 2 });
        if has_fallbacks {
            spec["model"]["fallbacks"] = json!([
                {"quantization": "Q8_0", "quality": 0.9},
                {"uri": LARGE, "quality": 0.7},
                {"uri": SMALL, "quantization": "Q4_0", "quality": 0.3},
            ]);
            spec["model"]["minQuality"] = json!(fate.pick(&[None, Some(0.0), Some(0.8)]));
        }
        if self.is_wide && !has_fallbacks && uri != HUGE && fate.below(4) > 0 {
            // These pins leave enough GPUs for each width.
            let (gpus, pins): (_, &[&str]) = fate.pick(&[
                (None, &[][..]),
                (Some(2), &[]),
                (Some(2), &[]),
                (Some(2), &["a.0", "a.2"]),
                (Some(3), &[]),
            ]);
            (spec["gpusPerWorker"], spec["placement"]["gpus"]) = (json!(gpus), json!(pins));
            if gpus.is_none() {
                spec["model"] = json!({"uri": WIDE});
            }
        }
        if fate.one_in(3) {
            // A job that changes its engine is prepared again too.
            let bucket = if has_fallbacks || self.is_wide {
                FROZEN
            } else {
                "bucket"
            };
            spec["input"] = json!({"uri": input_uri(bucket, fate.pick(&[1, 50, 300, 1000]))});
            let on_claim = job.0 == "x" && fate.one_in(2);
            let output = if on_claim {
                "pvc://data/out"
            } else {
                "s3://bucket/out"
            };
            spec["output"] = json!({"uri": output});
            spec["parallelism"] = json!(fate.pick(&[1, 2, 4]));
            spec["maxFailedPercent"] = json!(fate.one_in(8).then_some(0));
        }
        self.note("user", format_args!("submits {}/{name}: {spec}", job.0));
        self.cluster.submit_with(job, &spec);
    }

    pub fn meddle(&mut self) {
        let (key, value) = match self.fate.below(13) {
            0 => (
                "workerIdleSeconds",
                self.fate.pick(&["0", "3", "600", "soon"]).to_owned(),
            ),
            1 => ("defaultPolicy", self.fate.pick(&Policy::ALL).to_string()),
            2 => return self.delete_job(),
            3 => ("ageingSeconds", self.fate.pick(&["5", "3600"]).to_owned()),
            4 | 5 => {
                let scale = 1 + u32::from(self.is_wide);
                let limits = json!({
                    "maxPriority": self.fate.pick(&[None, Some(Priority::Normal)]),
                    "maxGpus": self.fate.pick(&[None, Some(0), Some(1), Some(1), Some(2)]).map(|it| it * scale),
                });
                ("teams", json!({"namespaces": {"x": limits}}).to_string())
            }
            _ => return self.edit_job(),
        };
        self.note("admin", format_args!("sets {key} to {value}"));
        self.cluster.set(key, &value);
    }

    fn edit_job(&mut self) {
        let unfinished = self
            .cluster
            .jobs
            .iter()
            .filter(|job| !job.phase().is_finished());
        let Some(mut job) = self.fate.any(unfinished).cloned() else {
            return;
        };
        let spec = &mut job.spec;
        let (field, value) = match self.fate.below(11) {
            0 => ("cancel", json!(spec.cancel.insert(true))),
            9.. => (
                "priority",
                json!(spec.priority.insert(self.fate.pick(&Priority::ALL))),
            ),
            1..5 if spec.output.is_some() => (
                "parallelism",
                json!(spec.parallelism.insert(self.fate.pick(&[1, 2, 4]))),
            ),
            _ => (
                "suspend",
                json!(spec.suspend.insert(spec.suspend != Some(true))),
            ),
        };
        let (namespace, name) = id(&job);
        self.note(
            "user",
            format_args!("sets {field} of {namespace}/{name} to {value}"),
        );
        (self.cluster.jobs).edit(id(&job), |stored| stored.spec = job.spec.clone());
    }

    /// Lifts what would hold a job for good.
    pub fn resume_all(&mut self) {
        let widest = if self.is_wide { 3 } else { 1 };
        let max_gpus = self.fate.pick(&[None, Some(widest), Some(widest + 1)]);
        let teams = json!({"default": {"maxGpus": max_gpus}});
        self.cluster.set("teams", &teams.to_string());
        for job in self.cluster.jobs.all() {
            (self.cluster.jobs).edit(id(&job), |job| job.spec.suspend = None);
        }
    }

    fn delete_job(&mut self) {
        if let Some(job) = self.fate.any(self.cluster.jobs.iter()).cloned() {
            let (namespace, name) = id(&job);
            self.note("user", format_args!("deletes {namespace}/{name}"));
            self.cluster.jobs.remove(id(&job));
        }
    }
}
