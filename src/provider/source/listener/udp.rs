//! Reading datagrams. Nothing can hold their senders back, so what does not fit is counted.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use rustix::net::sockopt;
use tokio::{net::UdpSocket, time::MissedTickBehavior};

use super::{
    Intake,
    cutter::{Cutter, Ending},
    incidents::{OVERFLOWED, OVERRUN},
};
use crate::provider::source::blocking;

const LARGEST_DATAGRAM: usize = 64 << 10;
const COUNT_DROPS_EVERY: Duration = Duration::from_secs(1);
/// What a datagram takes of the kernel's buffer at least.
const DATAGRAM_OVERHEAD: usize = 256;

/// The future ends when the intake has closed and all that had arrived is in the inbox.
pub async fn bind(intake: Arc<Intake>) -> io::Result<impl Future<Output = ()>> {
    let socket = UdpSocket::bind(intake.settings.address).await?;
    // Some kernels refuse too much, where others give what they can.
    let _ = sockopt::set_socket_recv_buffer_size(&socket, intake.settings.buffer_bytes);
    let inode = rustix::fs::fstat(&socket)?.st_ino.to_string();
    Ok(serve(socket, inode, intake))
}

async fn serve(socket: UdpSocket, inode: String, intake: Arc<Intake>) {
    let (mut buffer, mut counted) = (vec![0; LARGEST_DATAGRAM], 0);
    let mut ticks = tokio::time::interval(COUNT_DROPS_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let receiving = async {
        while let Some(received) =
            intake.closing.run_until_cancelled(socket.recv_from(&mut buffer)).await
        {
            // An error is of one datagram.
            let Ok((length, peer)) = received else { continue };
            let messages = cut(&intake, peer, &buffer[..length]);
            let dropped = messages.map(|message| u64::from(!intake.inbox.offer(peer, message)));
            if let dropped @ 1.. = dropped.sum() {
                intake.incidents.note(OVERFLOWED, dropped, Some(peer));
            }
        }
    };
    let counting = async {
        while intake.closing.run_until_cancelled(ticks.tick()).await.is_some() {
            count_drops(&intake, &inode, &mut counted).await;
        }
    };
    tokio::join!(receiving, counting);
    let Ok(socket) = socket.into_std() else { return };
    // Only as much as the kernel can have had, since a sender may never pause.
    let mut left = sockopt::socket_recv_buffer_size(&socket).unwrap_or(0) + LARGEST_DATAGRAM;
    while left > 0
        && let Ok((length, peer)) = socket.recv_from(&mut buffer)
    {
        left = left.saturating_sub(length + DATAGRAM_OVERHEAD);
        for message in cut(&intake, peer, &buffer[..length]) {
            intake.inbox.put(vec![message]).await;
        }
    }
    count_drops(&intake, &inode, &mut counted).await;
}

fn cut<'a>(intake: &'a Intake, peer: SocketAddr, datagram: &[u8]) -> Cutter<'a> {
    let mut cutter = Cutter::new(intake, peer);
    cutter.buffer().extend_from_slice(datagram);
    cutter.note_arrival();
    cutter.end(Ending::Clean);
    cutter
}

/// Linux lists each socket with its inode in the tenth column and its drops in the thirteenth.
async fn count_drops(intake: &Intake, inode: &str, counted: &mut u64) {
    let path = if intake.settings.address.is_ipv4() { "/proc/net/udp" } else { "/proc/net/udp6" };
    let table = blocking(move || Ok(std::fs::read_to_string(path).unwrap_or_default())).await;
    let drops = table.unwrap_or_default().lines().find_map(|line| {
        let mut columns = line.split_whitespace();
        columns.nth(9).filter(|column| *column == inode).and(columns.nth(2))?.parse::<u64>().ok()
    });
    if let Some(drops) = drops.filter(|drops| drops > counted) {
        intake.incidents.note(OVERRUN, drops - std::mem::replace(counted, drops), None);
    }
}
