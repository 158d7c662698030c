//! From the world and the time to the next writes. Nothing here does I/O or keeps state.

mod fleet;
mod leases;
mod placement;
mod progress;
mod retry;
mod status;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Failure, Reason};
use warmset_crds::{InferenceJob, InferenceTask};

use self::progress::Progress;
use crate::WorkerTemplate;
use crate::meta::{controller_uid, created, uid};
use crate::world::{Cached, World};
use crate::write::Write;

/// A task's job is left alone for this long, so that a quick job's only status is its last.
const QUIET_START: SignedDuration = SignedDuration::from_millis(200);

/// At most `room` writes, the most urgent first. What is left out is decided afresh next time.
pub fn decide(world: &World, template: &WorkerTemplate, now: Timestamp, room: usize) -> Vec<Write> {
    if !world.is_listed() || room == 0 {
        return Vec::new();
    }
    let view = View {
        world,
        template,
        now,
    };
    let mut writes = Writes {
        view,
        room,
        list: Vec::new(),
    };
    let mut claims = Claims::default();
    let unplaced = follow_jobs(view, &mut claims, &mut writes);
    leases::tend(view, &claims, &mut writes);
    placement::place(view, &claims, &unplaced, &mut writes);
    writes.list
}

#[derive(Clone, Copy)]
struct View<'a> {
    world: &'a World,
    template: &'a WorkerTemplate,
    now: Timestamp,
}

struct Writes<'a> {
    view: View<'a>,
    room: usize,
    list: Vec<Write>,
}

impl Writes<'_> {
    fn is_full(&self) -> bool {
        self.list.len() >= self.room
    }
}

/// Drops a write whose object has one outstanding.
impl Extend<Write> for Writes<'_> {
    fn extend<I: IntoIterator<Item = Write>>(&mut self, writes: I) {
        let View { world, now, .. } = self.view;
        let allowed = (writes.into_iter()).filter(|w| !world.ledger.blocks(&w.target(), now));
        self.list.extend(allowed.take(self.room - self.list.len()));
    }
}

/// The tasks that need each GPU: those that have not ended, and those being created.
///
/// There is one, unless a write that had been given up for lost arrived after all.
#[derive(Default)]
struct Claims<'a>(HashMap<&'a str, Vec<&'a InferenceTask>>);

impl<'a> Claims<'a> {
    fn add(&mut self, task: &'a InferenceTask) {
        for gpu in &task.spec.gpus {
            let tasks = self.0.entry(gpu).or_default();
            tasks.push(task);
            tasks.sort_by_key(|&task| (created(task), &task.metadata.name));
        }
    }

    /// Oldest first.
    fn on(&self, gpu: &str) -> &[&'a InferenceTask] {
        self.0.get(gpu).map_or(&[], Vec::as_slice)
    }
}

/// Folds each job's task into it, deletes the tasks that no job needs, and returns the jobs that
/// need one.
fn follow_jobs<'a>(
    view: View<'a>,
    claims: &mut Claims<'a>,
    writes: &mut Writes,
) -> Vec<&'a Cached<InferenceJob>> {
    let View { world, now, .. } = view;
    let mut tasks = BTreeMap::new();
    for task in world.tasks.iter() {
        let owner = controller_uid(&*task.object).unwrap_or(uid(&*task.object));
        tasks.insert((owner, task.object.spec.attempt), task);
    }
    let mut creations = HashMap::new();
    for (write, refusal) in world.ledger.blocking(now) {
        if let Write::CreateTask(task) = write {
            creations.insert(controller_uid(&**task), (&**task, refusal));
        }
    }

    let mut unplaced = Vec::new();
    for cached in world.jobs.iter() {
        let job = &cached.object;
        if let Some(task) = tasks.remove(&(uid(&**job), retry::current_attempt(job))) {
            let progress = progress::judge(view, task);
            let ended = matches!(progress, Progress::Ended(_));
            if !ended {
                claims.add(&task.object);
            }
            if ended || now >= task.first_seen + QUIET_START {
                writes.extend(status::fold(job, &task.object, progress, now));
            }
        } else if retry::has_open_attempt(job) {
            // An attempt is recorded only once its task has been seen, so this is no lag.
            let failure = Failure::new(Reason::WorkerLost, "the job's task was deleted");
            writes.extend(status::abandon(job, failure, now));
        } else {
            match creations.get(&Some(uid(&**job))) {
                Some((task, None)) => claims.add(task),
                Some((_, Some(refusal))) => writes.extend(status::task_refused(job, refusal, now)),
                None => unplaced.push(cached),
            }
        }
    }

    // What is left is folded already, or its job is gone. The plugin cancels any that still runs.
    let spent = (tasks.into_values().map(|task| &task.object))
        .filter(|task| task.metadata.deletion_timestamp.is_none());
    writes.extend(spent.map(Arc::clone).map(Write::DeleteTask));
    // A creation time is in whole seconds. Within one, the order of arrival decides.
    unplaced.sort_by_key(|job| job.first_seen);
    unplaced
}
