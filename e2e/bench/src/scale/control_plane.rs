//! A real etcd and API server on loopback, with the chart installed. No kubelet or controller runs.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::config::Kubeconfig;
use kube::{Api, Client};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;
use tokio::time::sleep;

use crate::api::{self, SYSTEM_NAMESPACE};
use crate::process::Service;

/// kube-scheduler's limit on its own requests a second. Its default of 50 would be all that was
/// measured; this is far above what the API server can take.
pub const SCHEDULER_QPS: u32 = 5000;
const TIMEOUT: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(200);
/// With no write for this long, a controller has done all that it will.
const QUIET: Duration = Duration::from_secs(2);
const QUIET_TIMEOUT: Duration = Duration::from_mins(15);

/// What is run. etcd, kube-apiserver, kube-scheduler and helm come from `PATH`.
#[derive(clap::Args)]
pub struct Product {
    /// The operator's binary
    #[arg(long)]
    operator: PathBuf,
    /// The chart's folder
    #[arg(long)]
    chart: PathBuf,
}

/// Fields drop in this order, so the folder outlasts the programs that write to it.
pub struct ControlPlane {
    pub client: Client,
    _api_server: Service,
    _etcd: Service,
    folder: TempDir,
}

impl ControlPlane {
    pub async fn start(product: &Product) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("warmset-bench-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let [etcd_port, peer_port, port] = free_ports()?;
        write_credentials(folder.path(), port)?;
        let mut etcd = start_etcd(folder.path(), etcd_port, peer_port)?;
        let mut api_server = start_api_server(folder.path(), etcd_port, port)?;

        let started = Instant::now();
        let client = loop {
            etcd.check()?;
            api_server.check()?;
            match connect(folder.path()).await {
                Ok(client) => break client,
                Err(_) if started.elapsed() < TIMEOUT => sleep(POLL).await,
                Err(error) => return Err(error.context(api_server.log_tail())),
            }
        };
        install(&product.chart, folder.path()).await?;
        Ok(Self {
            client,
            _api_server: api_server,
            _etcd: etcd,
            folder,
        })
    }

    /// The operator, with the arguments that the chart gives it, but with no election to wait for.
    pub async fn start_operator(&self, product: &Product) -> Result<Service> {
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), SYSTEM_NAMESPACE);
        let deployment = deployments.get("warmset-operator").await?;
        let mut arguments = (deployment.spec)
            .and_then(|spec| spec.template.spec?.containers.pop()?.args)
            .context("the chart gives the operator no arguments")?;
        arguments.retain(|argument| !argument.starts_with("--leader-"));
        Service::start(&product.operator, self.folder.path(), |operator| {
            (operator.args(arguments)).env("KUBECONFIG", kubeconfig(self.folder.path()))
        })
    }

    pub fn start_scheduler(&self) -> Result<Service> {
        Service::start("kube-scheduler".as_ref(), self.folder.path(), |scheduler| {
            scheduler
                .args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
                .arg(kubeconfig(self.folder.path()))
                .arg(format!("--kube-api-qps={SCHEDULER_QPS}"))
                .arg(format!("--kube-api-burst={SCHEDULER_QPS}"))
        })
    }

    /// Waits until nobody writes any more.
    pub async fn settle(&self) -> Result<()> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let (started, mut last) = (Instant::now(), None);
        loop {
            // Any list carries etcd's revision, which every write raises.
            let page = namespaces.list(&ListParams::default().limit(1)).await?;
            if page.metadata.resource_version == last {
                return Ok(());
            }
            ensure!(started.elapsed() < QUIET_TIMEOUT, "the writes never end");
            last = page.metadata.resource_version;
            sleep(QUIET).await;
        }
    }
}

fn free_ports<const N: usize>() -> Result<[u16; N]> {
    // Each is held until all are chosen, so that they differ.
    let (mut ports, mut held) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

fn kubeconfig(folder: &Path) -> PathBuf {
    folder.join("kubeconfig")
}

/// Everyone is the same administrator, whom the API server's flow control never holds back. It has
/// the operator's name, without which the chart's policies would refuse its workers.
fn write_credentials(folder: &Path, port: u16) -> Result<()> {
    let token = format!("{:032x}", rand::random::<u128>());
    let name = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:warmset-operator");
    let user = format!("{token},{name},bench,system:masters\n");
    fs::write(folder.join("tokens.csv"), user)?;
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "bench",
        "contexts": [{"name": "bench", "context": {
            "cluster": "bench", "user": "bench", "namespace": SYSTEM_NAMESPACE,
        }}],
        "clusters": [{"name": "bench", "cluster": {
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority": folder.join("apiserver.crt"),
        }}],
        "users": [{"name": "bench", "user": {"token": token}}],
    });
    Ok(fs::write(kubeconfig(folder), config.to_string())?)
}

fn start_etcd(folder: &Path, port: u16, peer_port: u16) -> Result<Service> {
    let [url, peer_url] = [port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
    Service::start("etcd".as_ref(), folder, |etcd| {
        etcd.current_dir(folder)
            .args(["--data-dir=etcd", "--unsafe-no-fsync"])
            .arg(format!("--listen-client-urls={url}"))
            .arg(format!("--advertise-client-urls={url}"))
            .arg(format!("--listen-peer-urls={peer_url}"))
            .arg(format!("--initial-advertise-peer-urls={peer_url}"))
            .arg(format!("--initial-cluster=default={peer_url}"))
    })
}

fn start_api_server(folder: &Path, etcd_port: u16, port: u16) -> Result<Service> {
    Service::start("kube-apiserver".as_ref(), folder, |server| {
        server
            .current_dir(folder)
            .arg(format!("--etcd-servers=http://127.0.0.1:{etcd_port}"))
            .arg(format!("--secure-port={port}"))
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                // It makes itself a key here, which also serves for tokens that nobody asks for.
                "--cert-dir=.",
                "--service-account-key-file=apiserver.key",
                "--service-account-signing-key-file=apiserver.key",
                "--service-account-issuer=https://127.0.0.1",
                // With conda-forge's etcd, which is 3.4, the estimates only time out.
                "--feature-gates=SizeBasedListCostEstimate=false",
                // These wait for controllers: to make an account, and to lift a new node's taint.
                "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            ])
    })
}

async fn connect(folder: &Path) -> Result<Client> {
    let client = Client::try_from(Kubeconfig::read_from(kubeconfig(folder))?)?;
    api::get_text(&client, "/readyz").await?;
    Ok(client)
}

async fn install(chart: &Path, folder: &Path) -> Result<()> {
    let helm = Command::new("helm")
        .args(["install", "warmset", "--create-namespace"])
        .arg(chart)
        .env("KUBECONFIG", kubeconfig(folder))
        .env("KUBECACHEDIR", folder.join("kubectl-cache"))
        .kill_on_drop(true)
        .output();
    let output = helm.await.context("cannot start helm")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "cannot install the chart: {stderr}"
    );
    Ok(())
}
