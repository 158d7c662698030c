//! Where a job's claims on volumes let it run.
//!
//! kube-scheduler and kubelet have the last word. This keeps a job from being sent, again and again,
//! where its pod could never start.

use std::collections::{HashMap, HashSet};

use warmset_core::Profile;
use warmset_crds::Gpu;
use warmset_placement::Volumes;

use crate::cache::volumes::Sharing;
use crate::meta::{Id, id};
use crate::pod::{check_pod, worker_pod};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;

pub const CLAIM_IN_USE: &str = "ClaimInUse";
pub const CLAIM_NOT_FOUND: &str = "ClaimNotFound";

/// Why a job waits: a reason and a message.
pub type Hindrance = (&'static str, String);

pub struct Mounts<'a> {
    view: View<'a>,
    /// For each claim that is not for all at once: the GPUs whose workers have it, or are to.
    users: HashMap<Id<'a>, Vec<&'a Gpu>>,
    /// Those of such claims that had no user, and that this decision has given one.
    taken: HashSet<Id<'a>>,
    /// Those that a job waits for, and that no job after it in this decision may have.
    withheld: HashSet<Id<'a>>,
}

impl<'a> Mounts<'a> {
    pub fn new(view: View<'a>, reservations: &Reservations<'a>) -> Self {
        let mut mounts = Self {
            view,
            users: HashMap::new(),
            taken: HashSet::new(),
            withheld: HashSet::new(),
        };
        for pod in view.cache.pods.iter() {
            if !pod.derived.pvcs.is_empty()
                && !check_pod::is_check(&pod.object)
                && !worker_pod::is_as_good_as_gone(&pod.object)
            {
                for gpu in worker_pod::gpus_of(&pod.object) {
                    mounts.add(id(&*pod.object).0, &pod.derived, gpu);
                }
            }
        }
        for task in reservations.tasks() {
            for gpu in view.cache.gpus_of(task) {
                mounts.add(id(task).0, &task.spec.profile, gpu);
            }
        }
        mounts
    }

    fn add(&mut self, namespace: &'a str, profile: &'a Profile, gpu: &str) {
        for claim in self.view.cache.exclusive_pvcs(namespace, profile) {
            let gpu = self.view.cache.gpus.get(("", gpu));
            let users = self.users.entry(claim).or_default();
            users.extend(gpu.map(|gpu| &**gpu));
        }
    }

    pub fn reach(
        &self,
        namespace: &'a str,
        profile: &'a Profile,
    ) -> Result<Volumes<'a>, Hindrance> {
        self.reach_beside(&self.users, namespace, profile)
    }

    /// What the job would reach if no worker had its claims.
    pub fn reach_once_freed(
        &self,
        namespace: &'a str,
        profile: &'a Profile,
    ) -> Option<Volumes<'a>> {
        self.reach_beside(&HashMap::new(), namespace, profile).ok()
    }

    fn reach_beside(
        &self,
        users: &HashMap<Id<'a>, Vec<&'a Gpu>>,
        namespace: &'a str,
        profile: &'a Profile,
    ) -> Result<Volumes<'a>, Hindrance> {
        let (cache, mut volumes) = (self.view.cache, Volumes::default());
        for mount in &profile.pvcs {
            let (name, claim_id) = (&mount.name, (namespace, mount.name.as_str()));
            let claim = cache.usable_pvc(claim_id).ok_or_else(|| {
                let message = format!(
                    "namespace {namespace} has no PersistentVolumeClaim {name}, or it is being \
                     deleted: create it, or delete the job and fix its URI"
                );
                (CLAIM_NOT_FOUND, message)
            })?;
            let volume = (claim.volume.as_ref()).and_then(|name| cache.volumes.get(("", name)));
            (volumes.affinities).extend(volume.and_then(|volume| volume.affinity.as_ref()));

            let workers = users.get(&claim_id).into_iter().flatten();
            let mut others = cache.capacity.nodes_with_pvc(claim_id);
            match claim.sharing_for(mount) {
                Sharing::All | Sharing::Readers => {}
                Sharing::OneNode => {
                    (volumes.nodes).extend(workers.map(|gpu| gpu.spec.node.as_str()).chain(others));
                }
                Sharing::OnePod => {
                    if let Some(node) = others.next() {
                        let message = format!(
                            "claim {name} is ReadWriteOncePod, and a pod on {node} has it mounted: \
                             `kubectl describe pvc {name}` names the pod"
                        );
                        return Err((CLAIM_IN_USE, message));
                    }
                    volumes.gpus.extend(workers.map(|gpu| id(*gpu).1));
                }
            }
        }
        for names in [&mut volumes.nodes, &mut volumes.gpus] {
            names.sort_unstable();
            names.dedup();
        }
        Ok(volumes)
    }

    /// The GPUs whose workers have those of the profile's claims that are not for all at once.
    pub fn users(&self, namespace: &'a str, profile: &'a Profile) -> Vec<&'a Gpu> {
        let pvcs = self.view.cache.exclusive_pvcs(namespace, profile);
        let users = pvcs.filter_map(|claim| self.users.get(&claim));
        users.flatten().copied().collect()
    }

    /// Keeps the claims from later jobs, a stream of which could hold them on one node for ever.
    pub fn withhold(&mut self, namespace: &'a str, profile: &'a Profile) {
        (self.withheld).extend(self.view.cache.exclusive_pvcs(namespace, profile));
    }

    pub fn is_withheld(&self, namespace: &'a str, profile: &'a Profile) -> bool {
        self.view
            .cache
            .exclusive_pvcs(namespace, profile)
            .any(|claim| self.withheld.contains(&claim))
    }

    /// Whether a task with this profile may be made now. The plan did not know where a claim with no
    /// user would go, so only the first task that it gives one does. The next plan knows.
    pub fn take(&mut self, namespace: &'a str, profile: &'a Profile) -> bool {
        let unused: Vec<_> = self
            .view
            .cache
            .exclusive_pvcs(namespace, profile)
            .filter(|claim| !self.users.contains_key(claim))
            .collect();
        let is_free = unused.iter().all(|claim| !self.taken.contains(claim));
        if is_free {
            self.taken.extend(unused);
        }
        is_free
    }
}
