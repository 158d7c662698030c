//! `warmset-worker batch`: one batch file, with no cluster.

mod files;
mod lock;
mod options;
mod progress;
mod resume;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use warmset_batch::BatchError;
use warmset_core::{IfExists, Parameters, Range, Requests, Workload};
use warmset_engine::Engine;
use warmset_openai::ModelName;
use warmset_storage::Storage;

use self::files::Files;
use self::lock::Lock;
use self::progress::RequestBar;
use super::{Run, Terms};

pub use self::options::Options;

/// How long a run that has failed waits for its last answers to be saved.
const LAST_COMMIT_PATIENCE: Duration = Duration::from_secs(10);

/// The output was written, with more error lines than the command allows.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} of {} requests failed, which is more than --max-failed-percent ({max_percent}); the output \
     has an error line for each of them", requests.failed, requests.total
)]
pub struct TooManyFailed {
    requests: Requests,
    max_percent: u32,
}

impl TooManyFailed {
    pub const EXIT_STATUS: u8 = 3;
}

pub fn run(options: &Options) -> Result<()> {
    // The files come first: a slip in their names should not cost a download.
    let storage = Storage::standalone();
    let files = Files::open(&options.input, &options.output, &storage)?;
    let mut lock = Lock::take(files.job())?;
    (files.job()).check_output(IfExists::Replace, &options.model.sources(&storage))?;
    let model = options.model.pin()?;
    let mut engine = model.load()?;

    lock.hold()?;
    let mut job = files.into_job()?;
    job.quantization = options.model.quantization();
    let context_length = options.model.sizing().context_length.unwrap_or_default();
    let settings = resume::settings(context_length, &engine);
    let (pinned, revision) = resume::prepare(&job, &model.fingerprints(), &settings)?;
    let range = Range {
        first: 0,
        end: pinned.requests,
    };
    let errors = job.working_folder.join("errors.jsonl");
    let date = resume::date(&job, &pinned)?;
    let mut bar = RequestBar::start(pinned.requests);
    let (mut skipped, mut is_last_try) = (None, false);
    let published = loop {
        let terms = Terms {
            workload: Workload::default(),
            model: ModelName {
                revision: revision.clone(),
                ..model.name()
            },
            parameters: Parameters::default(),
            date,
            time_limit: None,
            rejection: None,
        };
        let mut run = Run::start(&job, &pinned, range, terms, &engine);
        let answered = answer(&mut run, &mut engine, &mut bar, &lock);
        let progress = run.stop(LAST_COMMIT_PATIENCE);
        skipped.get_or_insert(progress.skipped);
        match answered.and_then(|()| Ok(job.publish(&pinned, &errors)?)) {
            // A chunk was damaged or removed after this run had counted it.
            Err(error)
                if !is_last_try && matches!(error.downcast_ref(), Some(BatchError::Gap { .. })) =>
            {
                is_last_try = true;
            }
            published => {
                break published.inspect_err(|_| bar.abandon(progress, &job.working_folder))?;
            }
        }
    };
    drop(engine);

    bar.finish(&published, skipped.unwrap_or_default());
    if published.is_partial {
        job.folder(&pinned).remove()?;
        if job.working_folder.holds(&job.input) {
            job.input.remove()?;
        }
        bail!(
            "no request was answered, so nothing was written to {}; the error lines are in \
             {errors}, and the first is on {}",
            job.output,
            published.first_error.unwrap_or_default()
        );
    }
    if lock.release()
        && let Err(error) = job.clean_up(&pinned)
    {
        tracing::warn!("{error}");
    }
    let failures = TooManyFailed {
        requests: published.tally.requests(pinned.requests),
        max_percent: options.max_failed_percent,
    };
    ensure!(
        !failures.requests.has_too_many_failed(failures.max_percent),
        failures
    );
    Ok(())
}

fn answer(
    run: &mut Run<Engine>,
    engine: &mut Engine,
    bar: &mut RequestBar,
    lock: &Lock,
) -> Result<()> {
    while !run.is_committed()? {
        lock.check()?;
        run.feed(engine)?;
        if engine.is_idle() {
            Run::<Engine>::wait();
        } else {
            run.collect(&mut engine.step_freeing(&mut || false)?);
        }
        bar.show(run.finished(), run.progress().skipped);
    }
    lock.confirm()
}
