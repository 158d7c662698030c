//! Turns the template of a fix into a diagnosis that has the job's real names.
//!
//! A template's first line is the fix in words. Each further line holds the arguments of one
//! `kubectl` command. [`Context::fill`] lists the placeholders.
//!
//! Users paste these commands into a shell. A placeholder must therefore stand only for values that
//! have been validated as names, and never for free text such as a message or a `nodeSelector`.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use serde::Serialize;
use warmset_core::StorageUri;
use warmset_crds::{Gpu, InferenceJob, Phase};

use crate::job_state::JobState;
use crate::names;

// Most of a job's spec is immutable and a finished job never runs again, so many fixes end with a
// copy of the job. `{rerun}` can be followed by flags of `kubectl warmset run`.
const RERUN: &str = "get ij {job} -n {ns} -o yaml | kubectl warmset run -f - --name {job}-2 -d";
const EDIT: &str = "get ij {job} -n {ns} -o yaml > {job}.yaml\n\
    warmset run -f {job}.yaml --name {job}-2 -d";

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// Present if it is more specific than the job's status message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// Absent if the job needs no help.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    pub commands: Vec<String>,
}

/// What a diagnosis is based on. The lists are empty if the user may not read them.
pub struct Context<'a> {
    pub job: &'a InferenceJob,
    pub state: JobState<'a>,
    pub gpus: &'a [Gpu],
    pub nodes: &'a [Node],
}

impl Context<'_> {
    /// `gpu` is the GPU that the fix is about, if one is known.
    pub fn diagnosis(&self, cause: Option<String>, template: &str, gpu: Option<&str>) -> Diagnosis {
        let mut template = template.to_owned();
        let has_copy = template.contains("{edit}") || template.contains("{rerun}");
        if has_copy && !self.state.phase.is_finished() {
            template += "\nwarmset cancel {job} -n {ns}";
        } else if !has_copy && !template.is_empty() && self.state.phase == Phase::Failed {
            template += "\n{rerun}";
        }
        if template.contains("{edit}") {
            template = template.replacen(
                '\n',
                " Do that in a saved copy of the job, and run the copy.\n",
                1,
            );
        } else if template.contains("{rerun}") {
            template = template.replacen('\n', " Then run a copy of the job.\n", 1);
        }
        let text = self.fill(template, gpu.unwrap_or("GPU"));
        let mut lines = text.lines();
        let fix = lines.next().map(str::to_owned);
        let commands = lines.map(|args| format!("kubectl {args}")).collect();
        Diagnosis {
            cause,
            fix,
            commands,
        }
    }

    fn fill(&self, template: String, gpu: &str) -> String {
        let (spec, attempt) = (&self.job.spec, self.job.attempts().last());
        // A message about a pod that cannot start names it, and it need not be the last worker.
        let is_pod = |word: &&str| word.starts_with("warmset-") && names::object(word).is_ok();
        let after_pod = self.state.message.split("pod ").skip(1);
        let pod = after_pod.filter_map(|it| it.split(' ').next()).find(is_pod);
        let runtime = self.job.runtime().filter(|it| names::object(it).is_ok());
        let values = [
            ("{rerun}", RERUN),
            ("{edit}", EDIT),
            ("{patch}", "patch ij {job} -n {ns} --type=merge -p"),
            ("{job}", self.state.job),
            ("{ns}", self.state.namespace),
            ("{gpu}", gpu),
            ("{node}", gpu.rsplit_once('.').map_or("NODE", |it| it.0)),
            (
                "{pod}",
                pod.or(attempt.map(|it| &*it.worker)).unwrap_or("POD"),
            ),
            ("{runtime}", runtime.unwrap_or("RUNTIME")),
            ("{secret}", spec.secret_name.as_deref().unwrap_or("SECRET")),
            ("{pvcs}", &self.pvcs().join(" ")),
        ];
        (values.iter()).fold(template, |text, (name, value)| text.replace(name, value))
    }

    /// The PVCs that the job's URIs name.
    pub fn pvcs(&self) -> Vec<String> {
        let (spec, model) = (&self.job.spec, &self.job.spec.model);
        let uris = (spec.input.uri.iter().chain([&model.uri]))
            .chain(spec.output.iter().map(|it| &it.uri))
            .chain(model.adapter.iter().map(|it| &it.uri))
            .chain(model.blend.iter().map(|it| &it.uri));
        let pvc = |uri: &String| Some(uri.parse::<StorageUri>().ok()?.pvc()?.to_owned());
        let pvcs: BTreeSet<_> = uris.filter_map(pvc).collect();
        pvcs.into_iter().collect()
    }
}
