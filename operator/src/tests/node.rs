//! A model of what runs on the nodes: kubelet, the device plugin and the worker.

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use serde_json::json;
use warmset_core::{Report, ResidentModel, Stage, Start};
use warmset_crds::{Gpu, InferenceTask};

use super::cluster::Cluster;
use super::objects;
use crate::table::id;
use crate::worker::{self, State};

pub struct Behaviour {
    /// What kubelet says of a pod that has just been bound.
    pub pod_status: PodStatus,
    pub stops_pods: bool,
    /// The last report of each task. With none, workers generate for ever.
    pub outcome: Option<Report>,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            pod_status: objects::pod_status("Running", &json!({"running": {}})),
            stops_pods: true,
            outcome: Some(objects::answered()),
        }
    }
}

impl Cluster {
    /// Each pod and each GPU takes one step.
    pub fn run_nodes(&mut self) {
        for pod in self.pods.all() {
            self.run_kubelet(&pod);
        }
        for gpu in self.gpus.all() {
            self.run_worker(&gpu);
        }
    }

    fn run_kubelet(&mut self, pod: &Pod) {
        if worker::is_terminating(pod) && self.behaviour.stops_pods {
            self.pods.remove(id(pod));
        } else if worker::occupies_gpu(pod) && pod.status.is_none() {
            let status = self.behaviour.pod_status.clone();
            self.pods.edit(id(pod), |pod| pod.status = Some(status));
        }
    }

    fn run_worker(&mut self, gpu: &Gpu) {
        let pod = (gpu.spec.holder.as_ref()).and_then(|h| self.pods.get((&h.namespace, &h.pod)));
        if pod.map(worker::state) != Some(State::Running) {
            return self.set_resident(gpu, None);
        }
        let mut tasks = self.tasks.all().into_iter();
        let Some(task) = tasks.find(|task| task.is_for(gpu) && !task.is_finished()) else {
            return;
        };
        let report = match (&task.status, self.behaviour.outcome.clone()) {
            (None, _) => {
                let resident = &gpu.status.as_ref().unwrap().resident_models;
                let warm = resident.iter().any(|r| r.uri == task.spec.work.model);
                Report {
                    stage: Stage::Generating,
                    start: Some(if warm { Start::Warm } else { Start::Cold }),
                    ..Report::default()
                }
            }
            (Some(first), Some(last)) => Report {
                start: first.start,
                ..last
            },
            (Some(_), None) => return,
        };
        self.set_resident(gpu, Some(&task));
        self.tasks
            .edit(id(&task), |task| task.status = Some(report));
    }

    fn set_resident(&mut self, gpu: &Gpu, task: Option<&InferenceTask>) {
        let model = task.map(|task| ResidentModel {
            uri: task.spec.work.model.clone(),
            revision: "commit".to_owned(),
            tier: warmset_core::Tier::Gpu,
            bytes: 1,
            namespace: None,
        });
        self.gpus.edit(id(gpu), |gpu| {
            gpu.status.as_mut().unwrap().resident_models = model.into_iter().collect();
        });
    }
}
