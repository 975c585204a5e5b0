//! Writing the responses that are ready together in one system call.
//!
//! HTTP/2 flushes after each response, and Tokio runs the connection as soon as a call has woken
//! it. So each of many small responses would cost both ends a trip through the kernel.

use std::{
    io::{self, IoSlice},
    mem,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker, ready},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::provider::remote::Socket;

/// A larger write is not copied.
const MOST_BYTES: usize = 64 << 10;
/// A connection that keeps writing flushes after this long, although its thread stays busy.
const LONGEST_WAIT: Duration = Duration::from_micros(300);
/// A client that makes one call at a time gains nothing by waiting, so it is tried only now and then.
const MOST_HURRIED: u8 = 15;

/// A flush returns at once, and wakes its task once the thread has run the others that are ready.
/// The next flush or read then does it.
#[derive(Debug)]
pub struct Gathering {
    io: Box<dyn Socket>,
    gathered: Vec<u8>,
    written: usize,
    put_off: Option<Arc<Reminder>>,
    /// More was written while the flush was put off.
    has_gained: bool,
    /// How many flushes go at once after a wait in vain, and how many of those are left.
    hurry: u8,
    hurried: u8,
}

#[derive(Debug)]
struct Reminder {
    since: Instant,
    has_rung: AtomicBool,
    task: Waker,
}

impl Reminder {
    fn set(task: &Waker) -> Arc<Self> {
        let (since, task) = (Instant::now(), task.clone());
        let reminder = Arc::new(Self { since, has_rung: AtomicBool::new(false), task });
        let waker = Waker::from(reminder.clone());
        let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
        reminder
    }

    fn is_due(&self) -> bool {
        self.has_rung.load(Ordering::Acquire) || self.since.elapsed() > LONGEST_WAIT
    }
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl Gathering {
    pub fn new(io: Box<dyn Socket>) -> Self {
        Self {
            io,
            gathered: Vec::new(),
            written: 0,
            put_off: None,
            has_gained: false,
            hurry: 0,
            hurried: 0,
        }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let rest @ [_, ..] = &self.gathered[self.written..] {
            match ready!(Pin::new(&mut self.io).poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        self.gathered.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }

    fn may_wait(&mut self, task: &Waker) -> bool {
        if self.hurried > 0 {
            self.hurried -= 1;
            return false;
        }
        !self.put_off.get_or_insert_with(|| Reminder::set(task)).is_due()
    }

    fn poll_flush_now(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        // There may be thousands of idle connections.
        self.gathered = Vec::new();
        if self.put_off.take().is_some() {
            let has_gained = mem::take(&mut self.has_gained);
            self.hurry = if has_gained { 0 } else { MOST_HURRIED.min(2 * self.hurry + 1) };
            self.hurried = self.hurry;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Gathering {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.put_off.as_ref().is_some_and(|it| it.has_rung.load(Ordering::Acquire)) {
            // What has arrived counts even if the client has gone. The next write reports that.
            let _ = self.poll_flush_now(cx);
        }
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Gathering {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = data.iter().map(|part| part.len()).sum();
        self.has_gained |= self.put_off.is_some();
        if self.gathered.len() + length > MOST_BYTES {
            ready!(self.poll_drain(cx))?;
        }
        if length > MOST_BYTES {
            return Pin::new(&mut self.io).poll_write_vectored(cx, data);
        }
        self.gathered.reserve(length);
        data.iter().for_each(|part| self.gathered.extend_from_slice(part));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.gathered.is_empty() || !self.may_wait(cx.waker()) {
            return self.poll_flush_now(cx);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_while_the_writer_only_reads() {
        let sizes = [1, 100, MOST_BYTES, 3, MOST_BYTES + 1, MOST_BYTES - 1, 2, 5000];
        let parts: Vec<_> = (0..).zip(sizes).map(|(byte, size)| vec![byte; size]).collect();
        let ((near, mut far), all) = (duplex(1000), parts.concat());
        let writer = tokio::spawn(async move {
            let mut near = Gathering::new(Box::new(near));
            for part in parts {
                near.write_all(&part).await.unwrap();
                near.flush().await.unwrap();
            }
            let answer = near.read_u8().await.unwrap();
            near.write_u8(answer).await.unwrap();
            near.shutdown().await.unwrap();
        });
        let mut read = vec![0; all.len()];
        far.read_exact(&mut read).await.unwrap();
        assert!(read == all);
        far.write_u8(9).await.unwrap();
        assert_eq!(far.read_u8().await.unwrap(), 9);
        writer.await.unwrap();
    }
}
