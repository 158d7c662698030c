//! A proxy that limits the speed of each connection, as a CDN or a bucket does.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const BLOCK_BYTES: u32 = 64 << 10;

/// Serves on loopback for as long as the process lives, and returns its URL.
pub fn spawn(server: SocketAddr, bytes_per_second: u32) -> io::Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || {
                drop(relay(&client, server, bytes_per_second));
                drop(client.shutdown(Shutdown::Both));
            });
        }
    });
    Ok(url)
}

fn relay(mut client: &TcpStream, server: SocketAddr, bytes_per_second: u32) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    let (mut requests, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        drop(io::copy(&mut requests, &mut to_server));
        drop(to_server.shutdown(Shutdown::Both));
    });
    let mut block = vec![0; BLOCK_BYTES as usize];
    let mut due = Instant::now();
    loop {
        let asked = Instant::now();
        let count = server.read(&mut block)?;
        if count == 0 {
            return Ok(());
        }
        // A block waits before it is sent, and idle time earns nothing. So neither a new connection nor
        // a new request gets a burst.
        let bytes = u32::try_from(count).unwrap_or(BLOCK_BYTES);
        due += asked.elapsed() + Duration::from_secs(1) * bytes / bytes_per_second;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        client.write_all(&block[..count])?;
    }
}
