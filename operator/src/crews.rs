//! How each GPU has fared with each batch. Like all history it is a hint: after a restart the next
//! reports teach it again.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use warmset_core::{Report, Stage};
use warmset_crds::InferenceTask;

use crate::meta::controller_uid;
use crate::ranges::Speed;
use crate::turns;

#[derive(Default)]
pub struct Crews {
    /// By the job's UID, and the GPU's name.
    stints: HashMap<String, BTreeMap<String, Stint>>,
    /// The UID of the job whose task each GPU was last given.
    last_jobs: HashMap<String, String>,
}

/// One GPU's work on one batch.
#[derive(Default)]
pub struct Stint {
    pub speed: Option<Speed>,
    /// When it last committed anything.
    pub advanced: Timestamp,
    /// When it was last given a range.
    pub served: Timestamp,
    /// Those of the last range that it was given.
    pub aged_levels: Option<u8>,
    /// When it came to the job from other work, and when it then began to answer.
    joined: Timestamp,
    ready: Option<Timestamp>,
    /// The numbers of the last task that it was given, and of the last that it finished.
    last_given: u32,
    last_finished: u32,
    /// When that one finished. It may have found its lines committed already, and not advanced.
    finished: Timestamp,
    /// For each of its tasks by number: the answers and the seconds that `speed` has taken in.
    measured: BTreeMap<u32, (u64, f64)>,
}

impl Crews {
    pub fn of(&self, job_uid: &str) -> impl Iterator<Item = (&str, &Stint)> {
        let stints = self.stints.get(job_uid).into_iter().flatten();
        stints.map(|(gpu, stint)| (gpu.as_str(), stint))
    }

    pub fn stint(&self, job_uid: &str, gpu: &str) -> Option<&Stint> {
        self.stints.get(job_uid)?.get(gpu)
    }

    /// The GPUs that left their last range unfinished, and have been quiet for longer than another.
    /// They may be cut off, though nothing says so yet.
    pub fn silent(&self, job_uid: &str) -> impl Iterator<Item = &str> {
        let signs = (self.of(job_uid)).map(|(_, stint)| stint.advanced.max(stint.finished));
        let latest = signs.max();
        let is_silent = move |stint: &Stint| {
            stint.last_given > stint.last_finished && Some(stint.advanced) < latest
        };
        (self.of(job_uid)).filter_map(move |(gpu, stint)| is_silent(stint).then_some(gpu))
    }

    pub fn task_seen(&mut self, task: &InferenceTask, is_new: bool, now: Timestamp) {
        let Some(job) = controller_uid(task).filter(|_| !task.is_prefetch()) else {
            return;
        };
        let (gpu, last_jobs) = (task.gpu().to_owned(), &mut self.last_jobs);
        let comes_over = is_new && last_jobs.insert(gpu.clone(), job.into()) != Some(job.into());
        if task.range().is_none() {
            return;
        }
        let stints = self.stints.entry(job.to_owned()).or_default();
        let is_first = !stints.contains_key(&gpu);
        let stint = stints.entry(gpu).or_default();
        if is_first || comes_over {
            (stint.joined, stint.ready) = (now, None);
        }
        if is_first || is_new {
            (stint.served, stint.aged_levels) = (now, task.spec.aged_levels);
        }
        stint.last_given = stint.last_given.max(task.spec.attempt);
        if let Some(report) = task.status.clone().map(Report::bounded) {
            stint.heard(task.spec.attempt, &report, now);
        }
    }

    pub fn task_gone(&mut self, task: &InferenceTask) {
        let stints = controller_uid(task).and_then(|job| self.stints.get_mut(job));
        if let Some(stint) = stints.and_then(|stints| stints.get_mut(task.gpu())) {
            stint.measured.remove(&task.spec.attempt);
        }
    }

    pub fn gpu_gone(&mut self, gpu: &str) {
        self.last_jobs.remove(gpu);
    }

    pub fn forget_before(&mut self, oldest: Timestamp) {
        self.stints.retain(|_, stints| {
            stints.retain(|_, stint| stint.served.max(stint.advanced) > oldest);
            !stints.is_empty()
        });
    }
}

impl Stint {
    /// Until when no other job is let in.
    pub fn turn_end(&self) -> Timestamp {
        turns::end(self.joined, self.ready)
    }

    fn heard(&mut self, task: u32, report: &Report, now: Timestamp) {
        if report.stage != Stage::Loading {
            self.ready.get_or_insert(now);
        }
        if report.is_finished() && task > self.last_finished {
            (self.last_finished, self.finished) = (task, now);
        }
        let (Some(batch), Some(seconds)) = (&report.batch, report.run_seconds()) else {
            return;
        };
        let answers = report.requests.done().saturating_sub(batch.skipped);
        let before = self.measured.entry(task).or_default();
        let new_answers = answers.saturating_sub(before.0);
        if let Some(latest) = Speed::measured(new_answers, seconds - before.1, batch.concurrency) {
            self.speed = Some(self.speed.map_or(latest, |speed| speed.followed_by(latest)));
            (*before, self.advanced) = ((answers, seconds), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_silent_beside_one_that_only_found_its_lines_committed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let stint = |last_given, advanced| Stint {
            advanced: at(advanced),
            last_given,
            ..Stint::default()
        };
        let (cut_off, mut relief) = (stint(1, 20), stint(2, 10));
        let nothing_new = Report {
            stage: Stage::Finished,
            ..Report::default()
        };
        relief.heard(2, &nothing_new, at(30));

        let mut crews = Crews::default();
        let stints = [("a.0".to_owned(), cut_off), ("b.0".to_owned(), relief)];
        crews.stints.insert("job".to_owned(), stints.into());
        assert_eq!(crews.silent("job").collect::<Vec<_>>(), ["a.0"]);
    }
}
