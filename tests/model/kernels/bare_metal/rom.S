// A boot ROM that runs ./driver, a static Linux program, on an emulated PC with no system.
//
// It enters long mode, loads the program and answers the few system calls that one thread needs.
// The output goes to port 0xe9, between the lines "begin" and "exit <0 or 1>". There is no
// interrupt table, so any fault stops the emulator before the second of those lines.
#include <asm/errno.h>
#include <asm/unistd.h>

#define SIZE 0x200000  // the ROM ends at 4 GiB
#define ADDRESS(label) (label - rom + 0x100000000 - SIZE)
#define STACK 0x400000  // just below the program
#define HEAP 0x1000000
#define HEAP_END 0x1000  // the one variable
#define ANSWER(name) cmp $ __NR_##name, %eax; je name

.macro print text
    lea 8f(%rip), %rsi
    mov $9f - 8f, %ecx
    mov $0xe9, %dx
    rep outsb
    jmp 9f
8:  .ascii "\text"
9:
.endm

rom:
    .incbin "driver"

    .org SIZE - 0x10000  // real mode sees only the last 64 KiB
top_pages:
    .quad ADDRESS(huge_pages) + 0x23
    .balign 4096, 0
huge_pages:  // the first 4 GiB, each at its own address
    .quad 0xe3, 0x400000e3, 0x800000e3, 0xc00000e3
    .balign 4096, 0
segments:
    .quad 0, 0x00209b0000000000  // none, and 64-bit code
segments_pointer:
    .word 15
    .long ADDRESS(segments)

    .code16
real_mode:
    lgdtl %cs:segments_pointer - top_pages
    mov $0x50620, %eax  // XSAVE, wrfsbase, SSE and wide page tables
    mov %eax, %cr4
    mov $ADDRESS(top_pages), %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx  // EFER: long mode and syscall
    mov $0x101, %eax
    xor %edx, %edx
    wrmsr
    mov $0x80000023, %eax  // paging, protection and the FPU
    mov %eax, %cr0
    ljmpl $8, $ADDRESS(long_mode)

    .code64
long_mode:
    mov $0xc0000082, %ecx  // LSTAR: where syscall jumps to
    mov $ADDRESS(system_call), %eax
    wrmsr
    xor %ecx, %ecx  // XCR0: the x87, SSE, AVX and AVX-512 registers
    mov $0xe7, %eax
    xsetbv
    fninit
    movq $(HEAP), HEAP_END
    print "\nbegin\n"

    mov $ADDRESS(rom), %ebx
    mov 32(%rbx), %rbp  // e_phoff
    add %rbx, %rbp
    movzwl 56(%rbx), %edx  // e_phnum
    mov $(STACK), %esp
    // Backwards: AT_NULL, AT_RANDOM, AT_PAGESZ, AT_PHNUM, AT_PHDR, no environment, no arguments.
    .irp word, $0, $0, $(STACK), $25, $4096, $6, %rdx, $5, %rbp, $3, $0, $0, $0
    push \word
    .endr

    // Memory starts as zeros, so the file's part of each ELF segment is all there is to load.
1:  cmpl $1, (%rbp)  // PT_LOAD
    jne 2f
    mov 8(%rbp), %rsi  // p_offset
    add %rbx, %rsi
    mov 16(%rbp), %rdi  // p_vaddr
    mov 32(%rbp), %rcx  // p_filesz
    rep movsb
2:  add $56, %rbp
    dec %edx  // ends at 0, which tells the program that there is no exit handler
    jnz 1b
    jmp *24(%rbx)  // e_entry

// The program runs in ring 0 too, so a jump returns to it. Its stack is left alone (red zone).
system_call:
    ANSWER(write)
    ANSWER(brk)
    ANSWER(arch_prctl)
    ANSWER(mprotect)
    ANSWER(futex)
    ANSWER(exit_group)
    mov $-ENOSYS, %rax
    jmp *%rcx

write:
    mov %rcx, %r11
    mov %rdx, %rax
    mov %rdx, %rcx
    mov $0xe9, %dx
    rep outsb
    sub %rax, %rsi
    mov %rax, %rdx
    jmp *%r11

brk:
    mov %rdi, %rax
    test %rdi, %rdi
    cmovz HEAP_END, %rax
    mov %rax, HEAP_END
    jmp *%rcx

arch_prctl:
    mov $-EINVAL, %rax
    cmp $0x1002, %edi  // ARCH_SET_FS, for thread-local storage
    jne 1f
    wrfsbase %rsi
mprotect:
futex:
    xor %eax, %eax
1:  jmp *%rcx

exit_group:
    print "exit "
    test %edi, %edi
    setnz %al
    add $'0', %al
    out %al, %dx
    print "\n"
    xchg %bx, %bx  // Bochs's breakpoint

    .org SIZE - 16  // the processor starts here
    .code16
    jmp real_mode
    .org SIZE
