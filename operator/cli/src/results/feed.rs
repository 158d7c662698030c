//! Reads a worker's feed, through the API server's port forwarding.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::sync::mpsc;
use warmset_core::Workload;
use warmset_core::feed::{MAX_LINE_BYTES, MAX_TEXT_BYTES, PORT, Piece, path};
use warmset_crds::{InferenceJob, InferenceTask, Phase, on_node};

use crate::cluster::{ApiError, Cluster, if_allowed};

/// A worker that has just started may not be listening yet. This retries for about three seconds.
const BACK_OFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_times(5);
const QUEUED_PIECES: usize = 64;

/// The attempt that is writing a job's answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub attempt: u32,
    job_uid: String,
    node: String,
    worker: String,
    /// For each prompt of its task, its position in the job.
    indices: Vec<u64>,
}

impl Source {
    pub fn of(job: &InferenceJob) -> Option<Self> {
        let has_text = job.workload() == Workload::LlmInference && !job.is_batch();
        let status = (job.status.as_ref()).filter(|it| has_text && it.phase == Phase::Running)?;
        let attempt = status.attempts.last().filter(|it| it.ended_at.is_none())?;
        let is_left = |index: &u64| status.results.iter().all(|kept| kept.index != *index);
        Some(Self {
            attempt: attempt.number,
            job_uid: job.uid().unwrap_or_default(),
            node: attempt.gpus.first()?.rsplit_once('.')?.0.to_owned(),
            worker: attempt.worker.clone(),
            indices: (0..job.spec.input.prompts.len() as u64)
                .filter(is_left)
                .collect(),
        })
    }

    /// Streams pieces, indexed as the job's prompts are, or an error. Dropping the receiver disconnects.
    pub fn open(self, cluster: Cluster) -> mpsc::Receiver<Result<Piece>> {
        let (sender, receiver) = mpsc::channel(QUEUED_PIECES);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                outcome = self.relay(&cluster, &sender) => if let Err(error) = outcome {
                    sender.send(Err(error)).await.ok();
                },
            }
        });
        receiver
    }

    async fn relay(&self, cluster: &Cluster, sender: &mpsc::Sender<Result<Piece>>) -> Result<()> {
        let of_node = ListParams::default().fields(&on_node(&self.node));
        let tasks = cluster.list(cluster.namespaced(), &of_node).await?;
        let is_ours = |task: &InferenceTask| {
            task.spec.attempt == self.attempt && task.job().is_some_and(|it| it.uid == self.job_uid)
        };
        // If the task is gone, the attempt has ended and the job's status will soon show it.
        let Some(task) = tasks.into_iter().find(is_ours).and_then(|it| it.uid()) else {
            return Ok(());
        };
        let connect = (|| self.connect(cluster, &task)).retry(BACK_OFF);
        let lines = if_allowed(connect.when(|it| !ApiError::is_forbidden(it)).await)?;
        let namespace = &cluster.namespace;
        let lines = lines.with_context(|| {
            format!("you may not port-forward to pods in {namespace}, which the role warmset-stream allows")
        })?;
        self.read(lines, sender).await
    }

    /// Returns the body of the response, once its headers have arrived.
    async fn connect(
        &self,
        cluster: &Cluster,
        task: &str,
    ) -> Result<impl AsyncBufRead + Unpin + use<>> {
        let pods = cluster.namespaced::<Pod>();
        let mut forwarder = cluster
            .call(pods.portforward(&self.worker, &[PORT]))
            .await?;
        let no_feed = || format!("the worker {} does not answer on port {PORT}", self.worker);
        let stream = forwarder.take_stream(PORT).with_context(no_feed)?;
        get(BufReader::new(stream), task)
            .await
            .with_context(no_feed)
    }

    /// A worker runs a tenant's model, so its feed is untrusted and the limits are enforced here.
    async fn read(
        &self,
        mut lines: impl AsyncBufRead + Unpin,
        sender: &mpsc::Sender<Result<Piece>>,
    ) -> Result<()> {
        let (mut line, mut text_bytes) = (Vec::new(), 0);
        loop {
            line.clear();
            let mut bounded = (&mut lines).take(MAX_LINE_BYTES as u64);
            let bytes = bounded.read_until(b'\n', &mut line).await?;
            ensure!(bytes < MAX_LINE_BYTES, "the worker sent too long a line");
            match line.as_slice() {
                [b'\n'] => continue,
                [.., b'\n'] => {}
                _ => return Ok(()),
            }
            let piece: Piece =
                serde_json::from_slice(&line).context("the worker's feed is malformed")?;
            text_bytes += piece.text.len();
            ensure!(
                text_bytes <= MAX_TEXT_BYTES,
                "the worker sent too much text"
            );
            let position = usize::try_from(piece.index).ok();
            let index = position.and_then(|it| self.indices.get(it));
            let index = *index.context("the worker answered a prompt that its task lacks")?;
            if sender.send(Ok(Piece { index, ..piece })).await.is_err() {
                return Ok(());
            }
        }
    }
}

/// Requests a task's feed, and reads up to its body. In HTTP/1.0 the body is not chunked.
async fn get<S: AsyncBufRead + AsyncWrite + Unpin>(mut stream: S, task: &str) -> Result<S> {
    let request = format!("GET {} HTTP/1.0\r\n\r\n", path(task));
    stream.write_all(request.as_bytes()).await?;
    let (mut head, mut text) = ((&mut stream).take(MAX_LINE_BYTES as u64), String::new());
    while !text.ends_with("\r\n\r\n") && head.read_line(&mut text).await? > 0 {}
    ensure!(
        text.split(' ').nth(1) == Some("200"),
        "it may be from another release"
    );
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{A_MINUTE_AGO, attempt, job};

    /// Its first attempt was preempted, with one of three prompts answered.
    fn resumed(spec: &Value, phase: &str) -> Option<Source> {
        let attempts = [
            attempt(1, &json!({"endedAt": A_MINUTE_AGO})),
            attempt(2, &json!({})),
        ];
        let kept = json!([{"index": 1, "text": "kept"}]);
        Source::of(&job(
            spec,
            &json!({"phase": phase, "attempts": attempts, "results": kept}),
        ))
    }

    async fn read(feed: &str) -> (Vec<(u64, String)>, Result<()>) {
        let (sender, mut receiver) = mpsc::channel(QUEUED_PIECES);
        let source = resumed(&json!({}), "Running").unwrap();
        let outcome = source.read(feed.as_bytes(), &sender).await;
        let pieces = std::iter::from_fn(|| receiver.try_recv().ok()?.ok());
        (
            pieces.map(|piece| (piece.index, piece.text)).collect(),
            outcome,
        )
    }

    #[test]
    fn only_a_running_attempt_at_inline_text_has_a_feed() {
        let source = resumed(&json!({}), "Running").unwrap();
        assert_eq!((source.attempt, source.node.as_str()), (2, "node.a"));
        assert_eq!(resumed(&json!({}), "Pending"), None);
        assert_eq!(resumed(&json!({"workload": "Embedding"}), "Running"), None);
        assert_eq!(
            resumed(&json!({"input": {"uri": "s3://b/k"}}), "Running"),
            None
        );
    }

    #[tokio::test]
    async fn a_tasks_indices_become_the_jobs_and_a_cut_off_line_is_the_end() {
        let feed =
            "\n{\"index\":1,\"text\":\"c\"}\n\n{\"index\":0,\"text\":\"a\"}\n{\"index\":0,\"te";
        let (pieces, outcome) = read(feed).await;
        assert_eq!(pieces, [(2, "c".to_owned()), (0, "a".to_owned())]);
        outcome.unwrap();
    }

    #[tokio::test]
    async fn a_feed_that_breaks_the_rules_is_left() {
        for (feed, cause) in [
            ("{\"index\":2,\"text\":\"\"}\n", "its task lacks"),
            ("HTTP/1.1 400\n", "malformed"),
            (&" ".repeat(MAX_LINE_BYTES), "too long"),
        ] {
            let (pieces, outcome) = read(feed).await;
            assert!(pieces.is_empty() && outcome.unwrap_err().to_string().contains(cause));
        }
    }

    #[tokio::test]
    async fn only_a_successful_response_is_a_feed() {
        let body = async |response: &str| {
            let stream = tokio::io::join(response.as_bytes(), tokio::io::sink());
            let (mut stream, mut body) = (get(stream, "uid").await.ok()?, String::new());
            stream.read_to_string(&mut body).await.ok().map(|_| body)
        };
        let response = "HTTP/1.0 200 OK\r\ndate: today\r\n\r\n{}\n";
        assert_eq!(body(response).await.as_deref(), Some("{}\n"));
        assert_eq!(body("HTTP/1.0 404 Not Found\r\n\r\n").await, None);
        // A worker of the first release closes the connection.
        assert_eq!(body("").await, None);
    }
}
