%global __os_install_post %{nil}
%global __spec_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
# This machine's kernel release may have more than one hyphen.
%global _wrong_version_format_terminate_build 0
@PREAMBLE@
Summary: Stand-in for the package of this name
License: MIT
AutoReqProv: no
%global module %(cd %{tree} && ls usr/src 2>/dev/null | sed 's|-[0-9]|/&|; s|/-|/|')
%global kernels %(cd %{tree} && ls usr/lib/modules 2>/dev/null)

%description
%{summary}.

%install
cp -a %{tree}/. %{buildroot}

%post
. /usr/lib/lab/controls.sh
echo "postinst %{name}" >> /var/log/lab/calls
! grep -qsx -e %{name} -e '' "$FAULTS/postinst" || die "%{name}: post-installation failed"

%posttrans
for kernel in %{kernels}; do depmod "$kernel" 2>/dev/null; done
[ -z "%{module}" ] || dkms install "%{module}"
[ %{name} != kernel-devel ] || [ ! -x /usr/sbin/dkms ] || dkms autoinstall
ldconfig
[ %{name} != nvidia-imex ] || systemctl enable nvidia-imex.service || true
systemctl daemon-reload || true

%preun
[ -z "%{module}" ] || dkms remove "%{module}"

%postun
for kernel in %{kernels}; do depmod "$kernel" 2>/dev/null; done
ldconfig

%files
