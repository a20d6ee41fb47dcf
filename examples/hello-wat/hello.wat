;; The smallest WAGI handler. wagid reads the text format, so this needs no toolchain.
(module
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 16) "Content-Type: text/plain\n\nHello, world!\n")
  (func (export "_start")
    (i32.store (i32.const 0) (i32.const 16))  ;; Where the response starts,
    (i32.store (i32.const 4) (i32.const 40))  ;; and its length.
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))
