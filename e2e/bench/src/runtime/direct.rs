//! The peer: llama-server on this machine, as a worker has started it, and a plain client.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, Config};
use serde_json::Value;
use tempfile::TempDir;

use crate::api;
use crate::batch::runner::Runner;
use crate::process::Service;

const POLL: Duration = Duration::from_millis(50);

pub struct Direct {
    client: Client,
    pub concurrency: usize,
    _server: Service,
    _logs: TempDir,
}

impl Direct {
    /// Copies the arguments and the variables of the one llama-server on the runner's node.
    pub async fn like_the_workers(runner: &Runner, program: &Path, model: &Path) -> Result<Self> {
        let read = |file| {
            let name = "$(grep --no-messages -lx llama-server /proc/[0-9]*/comm)";
            runner.on_node(&format!(r#"name={name}; cat "${{name%comm}}{file}""#), "")
        };
        let (command, environment) = (read("cmdline")?, read("environ")?);
        let mut arguments: Vec<_> = command.split_terminator('\0').skip(1).collect();
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let (port, model) = (address.port().to_string(), model.to_string_lossy());
        *value_of("--port", &mut arguments)? = &port;
        *value_of("--model", &mut arguments)? = &model;
        let concurrency = value_of("--parallel", &mut arguments)?.parse()?;
        let variables = environment.split('\0').filter_map(|it| it.split_once('='));
        let variables = variables.filter(|(name, _)| name.starts_with("LLAMA_"));

        let logs = tempfile::tempdir()?;
        let mut server = Service::start(program, logs.path(), |server| {
            server.args(arguments).envs(variables)
        })?;
        // It is an HTTP client with a pool of connections, whatever it talks to.
        let client = Client::try_from(Config::new(format!("http://{address}").parse()?))?;
        while api::get_text(&client, "/health").await.is_err() {
            server.check()?;
            tokio::time::sleep(POLL).await;
        }
        Ok(Self {
            client,
            concurrency,
            _server: server,
            _logs: logs,
        })
    }

    /// Returns the seconds that it took, and the tokens of the answers.
    pub async fn complete(&self, bodies: &[Value]) -> Result<(f64, u64)> {
        let started = Instant::now();
        let replies = stream::iter(bodies).map(async |body| {
            let request = http::Request::post("/v1/completions")
                .header(http::header::CONTENT_TYPE, "application/json")
                .body(serde_json::to_vec(body)?)?;
            let reply: Value = self.client.request(request).await?;
            (reply["usage"]["completion_tokens"].as_u64()).context("a reply has no usage")
        });
        let tokens: Vec<_> = (replies.buffer_unordered(self.concurrency).try_collect()).await?;
        Ok((started.elapsed().as_secs_f64(), tokens.iter().sum()))
    }
}

fn value_of<'a, 'b>(option: &str, arguments: &'a mut [&'b str]) -> Result<&'a mut &'b str> {
    let mut rest = arguments.iter_mut().skip_while(|word| **word != option);
    (rest.nth(1)).with_context(|| format!("the worker's llama-server has no {option}"))
}
