//! Forwards a backup to a reader that may be slow or stalled.
//!
//! An export of the embedded store holds a snapshot, and SQLite's write-ahead log grows for as long
//! as one is held. So once `must_not_wait` says that blocking on the reader costs too much, the
//! rest goes into a compressed temporary file, which is sent after the snapshot is released.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    sync::mpsc::{SyncSender, TrySendError, sync_channel},
    thread::{self, JoinHandle},
    time::Duration,
};

/// How many writes may be queued for the reader. The caller buffers its writes into large chunks.
const CHUNKS_AHEAD: usize = 16;
const READER_POLL: Duration = Duration::from_millis(1);

pub struct Spool<F> {
    chunks: SyncSender<Vec<u8>>,
    writer_thread: JoinHandle<io::Result<()>>,
    must_not_wait: F,
    file: Option<zstd::Encoder<'static, File>>,
}

impl<F: Fn() -> bool> Spool<F> {
    pub fn new(mut out: impl Write + Send + 'static, must_not_wait: F) -> Self {
        let (chunks, receiver) = sync_channel::<Vec<u8>>(CHUNKS_AHEAD);
        let writer_thread = thread::spawn(move || {
            receiver.iter().try_for_each(|chunk| out.write_all(&chunk))?;
            out.flush()
        });
        Self { chunks, writer_thread, must_not_wait, file: None }
    }

    /// Blocks until everything is written to the output. If the output failed, returns its error.
    pub fn finish(self) -> io::Result<()> {
        if let Some(file) = self.file {
            let mut file = file.finish().map_err(in_temporary_file)?;
            file.rewind()?;
            let (mut rest, mut chunk) = (zstd::Decoder::new(file)?, vec![0; 1 << 16]);
            while let count @ 1.. = rest.read(&mut chunk)?
                && self.chunks.send(chunk[..count].into()).is_ok()
            {}
        }
        drop(self.chunks);
        self.writer_thread
            .join()
            .map_err(|_| io::Error::other("the output's thread has panicked"))?
    }
}

impl<F: Fn() -> bool> Write for Spool<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut chunk = bytes.to_vec();
        loop {
            if let Some(file) = &mut self.file {
                return file.write(bytes).map_err(in_temporary_file);
            }
            chunk = match self.chunks.try_send(chunk) {
                Ok(()) => return Ok(bytes.len()),
                Err(TrySendError::Disconnected(_)) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(TrySendError::Full(chunk)) => chunk,
            };
            if (self.must_not_wait)() {
                let file = tempfile::tempfile().map_err(in_temporary_file)?;
                self.file = Some(zstd::Encoder::new(file, 1)?);
            } else {
                thread::sleep(READER_POLL);
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn in_temporary_file(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    io::Error::other(format!(
        "the backup is read too slowly, and cannot wait in {} (TMPDIR): {error}",
        folder.display()
    ))
}
