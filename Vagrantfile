# Two Debian hosts on a private network: "protected" runs weir, and "traffic" sends to it.
# docs/development.md shows how to use them.
Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: %w[bin/ dist/]

  %w[virtualbox libvirt].each do |name|
    config.vm.provider name do |machine|
      machine.cpus = 2
      machine.memory = 3072
    end
  end

  config.vm.provision "tools", type: "shell", inline: "/vagrant/scripts/install.sh test"

  config.vm.define "protected", primary: true do |host|
    host.vm.hostname = "protected"
    host.vm.network "private_network", ip: "192.168.56.10", nic_type: "virtio"
    # The backported Go fetches the version that go.mod names.
    host.vm.provision "weir", type: "shell", privileged: false, inline: <<~SHELL
      set -e
      sudo apt-get -qq update
      sudo apt-get -qq install -t bookworm-backports golang-go make
      GOTOOLCHAIN=auto make -C /vagrant install
    SHELL
  end

  config.vm.define "traffic" do |host|
    host.vm.hostname = "traffic"
    host.vm.network "private_network", ip: "192.168.56.20", nic_type: "virtio"
  end
end
